// Filters the gallery. Each error group has a caption and an outline with the same data attributes.
const classSelect = document.getElementById("class-filter");
const typeSelect = document.getElementById("type-filter");
const figures = document.querySelectorAll("#gallery figure");
// Rows of [error type, object's class id, detection's class id, count], over all scored images.
const errorCounts = JSON.parse(document.getElementById("gallery").dataset.errorCounts);

function matchesFilters(errorType, classIds) {
  return (
    (typeSelect.value === "" || Number(typeSelect.value) === errorType) &&
    (classSelect.value === "" || classIds.includes(Number(classSelect.value)))
  );
}

function applyFilters() {
  let shownErrorCount = 0;
  let shownImageCount = 0;
  for (const figure of figures) {
    let matchCount = 0;
    for (const element of figure.querySelectorAll("[data-type]")) {
      const isMatch = matchesFilters(Number(element.dataset.type), JSON.parse(element.dataset.classes));
      element.classList.toggle("filtered", !isMatch);
      if (isMatch) matchCount += Number(element.dataset.count ?? 0);
    }
    figure.hidden = matchCount === 0;
    figure.style.order = -matchCount;
    shownErrorCount += matchCount;
    shownImageCount += matchCount > 0;
  }
  const totalCount = errorCounts
    .filter(([errorType, ...rest]) => matchesFilters(errorType, rest.slice(0, 2)))
    .reduce((sum, row) => sum + row[3], 0);
  document.getElementById("gallery-status").textContent =
    `Mistakes shown: ${shownErrorCount} of ${totalCount}, in ${shownImageCount} image${shownImageCount === 1 ? "" : "s"}.`;
}

for (const figure of figures) {
  const outlines = figure.querySelectorAll("path[data-type]");
  figure.querySelectorAll("figcaption [data-type]").forEach((caption, index) => {
    for (const eventName of ["pointerenter", "focus"]) {
      caption.addEventListener(eventName, () => outlines[index].classList.add("highlighted"));
    }
    for (const eventName of ["pointerleave", "blur"]) {
      caption.addEventListener(eventName, () => outlines[index].classList.remove("highlighted"));
    }
  });
}
classSelect.addEventListener("change", applyFilters);
typeSelect.addEventListener("change", applyFilters);
applyFilters();
