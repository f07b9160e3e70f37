// The bar at the top of each page.

import { h, renderIconButton } from "./dom.js";

export function renderHeader(...children) {
  const menu = renderIconButton("menu", "Menu", () => {
    document.body.classList.add("drawer-open");
    document.querySelector(".sidebar a").focus();
  });
  menu.classList.add("menu");
  return h("header.bar", menu, children);
}

export function setTitle(text) {
  const title = text ? `${text.slice(0, 60)} · Outlast` : "Outlast";
  if (document.title !== title) document.title = title;
}
