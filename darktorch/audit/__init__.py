"""Ranking of suspected label errors from out-of-sample predictions."""
