// One workspace file: its source, or a preview of an image, a Markdown document or a page.

import { buildRunPath, downloadFile, encodeBase64, fetchJson, sendRequest } from "../api.js";
import { withErrorToast } from "../dialogs.js";
import {
  coalesceCalls,
  h,
  renderEmptyState,
  renderIconButton,
  renderImage,
  renderSegmentedControl,
  renderSkeleton,
  setChildren,
} from "../dom.js";
import { formatBytes } from "../format.js";
import { parseHtml, renderCode } from "../rendering.js";

const MAX_PREVIEW_BYTES = 5e6;
const VIEW_LABELS = { source: "Source", preview: "Preview" };
const IMAGE_SUBTYPES = {
  png: "png",
  jpg: "jpeg",
  jpeg: "jpeg",
  gif: "gif",
  webp: "webp",
  svg: "svg+xml",
};
// A preview reloads when one of these changes, but not for a log or a data file.
const ASSET_PATH = /\.(html?|css|m?js|png|jpe?g|gif|webp|avif|svg)$/i;

export class FilePreview {
  #content = h(".preview", renderSkeleton());
  #view = "source";
  #file;
  #assets;
  #loadedVersion;

  constructor(runId, path, onClose) {
    Object.assign(this, { runId, path });
    this.name = path.split("/").at(-1);
    this.extension = this.name.split(".").at(-1).toLowerCase();
    this.url = buildRunPath(runId, "file", { path });
    const selectView = (view) => {
      this.#view = view;
      this.#loadIfChanged();
    };
    const head = h(
      ".preview-head",
      renderIconButton("left", "Back to the files", onClose),
      h("b.cut.grow", path),
      ["md", "html", "htm"].includes(this.extension) &&
        renderSegmentedControl("Show", VIEW_LABELS, this.#view, selectView),
      renderIconButton(
        "download",
        `Download ${this.name}`,
        withErrorToast(() => downloadFile(this.url, this.name)),
      ),
    );
    this.elements = [head, this.#content];
  }

  /** Show the current version, given all `files` of the workspace. */
  update(files) {
    this.#file = files.find(({ path }) => path === this.path);
    this.#assets = files.filter(({ path }) => ASSET_PATH.test(path));
    this.#loadIfChanged();
  }

  #loadIfChanged = coalesceCalls(async () => {
    try {
      const isPreview = this.#view === "preview";
      const siteUrl = isPreview && (await this.#fetchSiteUrl());
      const version = JSON.stringify([this.#file, siteUrl, isPreview && this.#assets]);
      if (version === this.#loadedVersion) return;
      const element = await (isPreview ? this.#loadPreview(siteUrl) : this.#loadSource());
      setChildren(this.#content, element);
      this.#loadedVersion = version;
    } catch (error) {
      this.#loadedVersion = null;
      setChildren(this.#content, renderEmptyState("alert", "It can't be read", error.message));
    }
  });

  /** Return the URL that serves the workspace's files. Each request renews it. */
  async #fetchSiteUrl() {
    const body = { base_url: new URL(".", location.href).href };
    return (await fetchJson(buildRunPath(this.runId, "preview"), { body })).url;
  }

  async #loadSource() {
    const { size } = this.#file;
    if (size > MAX_PREVIEW_BYTES) return renderTooLargeState(size);
    const blob = await (await sendRequest(this.url)).blob();
    if (Object.hasOwn(IMAGE_SUBTYPES, this.extension)) {
      const media_type = `image/${IMAGE_SUBTYPES[this.extension]}`;
      return h(".pictures", renderImage({ data: await encodeBase64(blob), media_type }, this.name));
    }
    const text = await blob.text();
    return text.includes("\0")
      ? renderEmptyState("file", "Not a text file", "Download it to open it.")
      : renderCode(text, this.name);
  }

  async #loadPreview(siteUrl) {
    const fileUrl = siteUrl + this.path.split("/").map(encodeURIComponent).join("/");
    if (this.extension !== "md")
      return h("iframe", { src: fileUrl, sandbox: "allow-scripts allow-forms", title: this.name });
    if (this.#file.size > MAX_PREVIEW_BYTES) return renderTooLargeState(this.#file.size);
    const text = await (await sendRequest(this.url)).text();
    const [html] = await fetchJson("api/render", { body: [{ text, is_document: true }] });
    const element = h(".prose", parseHtml(html));
    for (const image of element.querySelectorAll("img")) loadImage(image, fileUrl, siteUrl);
    return element;
  }
}

const renderTooLargeState = (size) =>
  renderEmptyState("file", "Too large to show", `Download it to see all ${formatBytes(size)}.`);

/** Load a document's image if it is in the workspace, whose root is `/`, or else show its text. */
function loadImage(image, documentUrl, siteUrl) {
  const { source } = image.dataset;
  const url = source.startsWith("/")
    ? URL.parse(`.${source}`, siteUrl)
    : URL.parse(source, documentUrl);
  const showText = () => image.replaceWith(h("span.faint", `[${image.alt || source}]`));
  if (!url?.href.startsWith(siteUrl)) return showText();
  image.addEventListener("error", showText);
  image.src = url.href;
}
