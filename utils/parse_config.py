from darktorch.darknet.cfg import parse_data_config, parse_model_config

__all__ = ["parse_data_config", "parse_model_config"]
