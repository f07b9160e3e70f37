// SVG line icons on a 24 by 24 grid.

const CIRCLE_PATH = "M21 12a9 9 0 1 1-18 0 9 9 0 0 1 18 0";
const DOCUMENT_PATH = "M6 3h8l5 5v12a1 1 0 0 1-1 1H6a1 1 0 0 1-1-1V4a1 1 0 0 1 1-1M14 3v5h5";
const SHIELD_PATH = "M12 3l7.5 3v6c0 4-3 7.5-7.5 9-4.5-1.5-7.5-5-7.5-9V6z";
const buildCirclePath = (x, y, r) =>
  `M${x + r} ${y}a${r} ${r} 0 1 1-${2 * r} 0 ${r} ${r} 0 0 1 ${2 * r} 0`;

const PATHS = {
  agents: `${buildCirclePath(9, 8, 3.5)}M3 20c0-4 3-5 6-5s6 1 6 5M16 5c3 1 3 5 0 6M18 15c2 .5 3 2 3 5`,
  alert: "M12 4l9.5 16h-19zM12 10v4M12 17v.1",
  attach:
    "M19 12l-6.5 6.5a5 5 0 0 1-7-7l7-7a3.3 3.3 0 0 1 4.7 4.7l-7 7a1.7 1.7 0 0 1-2.4-2.4L14 7.5",
  bolt: "M13 3L5 14h6l-1 7 8-11h-6z",
  bookmark: "M7 3h10a1 1 0 0 1 1 1v17l-6-4-6 4V4a1 1 0 0 1 1-1",
  braces: "M9 4C5 4 8 12 4 12c4 0 1 8 5 8M15 4c4 0 1 8 5 8-4 0-1 8-5 8",
  calendar:
    "M5 6h14a1 1 0 0 1 1 1v12a1 1 0 0 1-1 1H5a1 1 0 0 1-1-1V7a1 1 0 0 1 1-1M4 11h16M8 3v5M16 3v5",
  chart: "M5 20v-7M12 20V5M19 20V9",
  chat: "M6 4h12a3 3 0 0 1 3 3v7a3 3 0 0 1-3 3h-7l-5 4v-4a3 3 0 0 1-3-3V7a3 3 0 0 1 3-3",
  check: "M5 13l4.5 4.5L19 7",
  clock: `${CIRCLE_PATH}M12 7v5l3 2`,
  close: "M6 6l12 12M18 6L6 18",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2M5 15l-1-2V6a2 2 0 0 1 2-2h7l2 1",
  down: "M7 10l5 5 5-5",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-4.5L16 4.5a2.4 2.4 0 0 1 3.5 3.5L8.5 19zM14 7l3 3",
  external: "M8 16L17 7M9 7h8v8",
  file: DOCUMENT_PATH,
  folder: "M3 7a2 2 0 0 1 2-2h4l2 2.5h8a2 2 0 0 1 2 2V17a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2z",
  fork: `${buildCirclePath(7, 5, 2)}${buildCirclePath(7, 19, 2)}${buildCirclePath(17, 7, 2)}M7 7v10M17 9c0 5-10 2-10 8`,
  globe: `${CIRCLE_PATH}M3 12h18M12 3c-5 5-5 13 0 18 5-5 5-13 0-18`,
  graph: "M9 3h6v5H9zM3 16h6v5H3zM15 16h6v5h-6zM12 8v4M6 16v-4h12v4",
  info: `${CIRCLE_PATH}M12 11v5M12 8v.1`,
  key: `${buildCirclePath(8, 15, 4)}M11 12l8-8M16 7l3 3`,
  layers: "M12 4l9 5-9 5-9-5zM3 14.5l9 5 9-5",
  left: "M14 6l-6 6 6 6",
  list: "M9 6h11M9 12h11M9 18h11M4.5 6h.1M4.5 12h.1M4.5 18h.1",
  menu: "M4 7h16M4 12h16M4 17h10",
  moon: "M20 14.5A8.5 8.5 0 1 1 9.5 4a7 7 0 0 0 10.5 10.5",
  pause: "M9 6v12M15 6v12",
  play: "M8 5l11 7-11 7z",
  plus: "M12 5v14M5 12h14",
  question: `${CIRCLE_PATH}M9.5 9.5c0-3 5-3 5 0 0 2-2.5 1.5-2.5 4M12 16.5v.1`,
  right: "M10 6l6 6-6 6",
  search: `${buildCirclePath(11, 11, 6.5)}M16 16l4 4`,
  send: "M12 19V5M6 11l6-6 6 6",
  shield: SHIELD_PATH,
  shrink: "M4 12h16M9 4l3 4 3-4M9 20l3-4 3 4",
  signal:
    "M12 12v.1M8.5 8.5a5 5 0 0 0 0 7M15.5 8.5a5 5 0 0 1 0 7M5.5 5.5a9.2 9.2 0 0 0 0 13M18.5 5.5a9.2 9.2 0 0 1 0 13",
  spark: "M12 3c1 6 3 8 9 9-6 1-8 3-9 9-1-6-3-8-9-9 6-1 8-3 9-9",
  stop: "M7 7h10v10H7z",
  terminal: "M5 7l5 5-5 5M13 17h6",
  tool: "M10 4h4v3h5v4h-2a2 2 0 0 0 0 4h2v5H5V7h5z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  undo: "M9 5L4 10l5 5M4 10h11a5 5 0 0 1 0 10h-3",
  user: `${buildCirclePath(12, 8, 4)}M5 20c0-4 3-5 7-5s7 1 7 5`,
  verified: `${SHIELD_PATH}M9 12l2 2 4-4`,
};

export function renderIcon(name) {
  const namespace = "http://www.w3.org/2000/svg";
  const element = document.createElementNS(namespace, "svg");
  element.setAttribute("viewBox", "0 0 24 24");
  element.setAttribute("class", `icon icon-${name}`);
  element.setAttribute("aria-hidden", "true");
  element.appendChild(document.createElementNS(namespace, "path")).setAttribute("d", PATHS[name]);
  return element;
}
