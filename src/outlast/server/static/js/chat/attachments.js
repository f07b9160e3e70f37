// A sent message's attachments, which an edit of that message can remove.

import { h, renderIconButton, renderImage, setChildren } from "../dom.js";
import { renderIcon } from "../icons.js";

// The server writes these formats, and reads them in a fork's message: see core/attachments.py.
const QUOTATION_SEPARATOR = /(?<=\n<\/file>)\n\n(?=<file[ >])/;
const formatListing = (names) => `[Attached, in the workspace: ${names.join(", ")}]`;

const IMAGE_NAME = /\.(png|jpe?g|gif|webp)$/i;

const isPdf = (file) => file.media_type === "application/pdf";

export class AttachmentEditor {
  element = h(".chips");
  /** Each has a `label` and any of a workspace `name`, a `quotation` and a `file` for the model. */
  #attachments;

  constructor(message, onRemove) {
    this.onRemove = onRemove;
    this.#attachments = listAttachments(message);
    this.#render();
  }

  get isEmpty() {
    return !this.#attachments.length;
  }

  /** The remaining images and PDFs. */
  get files() {
    return this.#collectValues("file");
  }

  /** Return `userText`, followed by the listing or the quotations of the remaining files. */
  buildText(userText) {
    const names = this.#collectValues("name");
    return [userText, ...this.#collectValues("quotation"), names.length && formatListing(names)]
      .filter(Boolean)
      .join("\n\n");
  }

  #collectValues(key) {
    return this.#attachments.map((attachment) => attachment[key]).filter(Boolean);
  }

  #render() {
    const renderChip = (attachment) => {
      const { label, file } = attachment;
      const removeAttachment = () => {
        this.#attachments = this.#attachments.filter((other) => other !== attachment);
        this.#render();
        this.onRemove();
      };
      return h(
        ".chip",
        file && !isPdf(file) ? renderImage(file, "") : renderIcon("file"),
        h("span.cut", label),
        renderIconButton("close", `Remove ${label}`, removeAttachment),
      );
    };
    setChildren(this.element, this.#attachments.map(renderChip));
  }
}

function listAttachments({ text, images: files, attachments: record }) {
  const { names = [], user_text: userText = "", is_inline: isInline } = record ?? {};
  const attachments = isInline
    ? splitQuotations(text.slice(userText.length).trimStart(), names)
    : names.map((name) => ({ label: name, name }));
  // A file that went to both the workspace and the model is one attachment. Images have no name.
  const images = files.filter((file) => !isPdf(file));
  const storedImages = attachments.filter(({ name }) => IMAGE_NAME.test(name));
  for (const file of files) {
    const imageIndex = images.indexOf(file);
    const stored =
      imageIndex >= 0 && images.length === storedImages.length
        ? storedImages[imageIndex]
        : attachments.find((other) => other.name && other.name === file.name && !other.file);
    const label = file.name || (isPdf(file) ? "PDF" : `image ${imageIndex + 1}`);
    if (stored) stored.file = file;
    else attachments.push({ label, file });
  }
  return attachments;
}

function splitQuotations(text, names) {
  const quotations = text.split(QUOTATION_SEPARATOR);
  // If a file contains the separator, the quotations can only be removed together.
  return quotations.length === names.length
    ? quotations.map((quotation, index) => ({ label: names[index], quotation }))
    : [{ label: names.join(", "), quotation: text }];
}
