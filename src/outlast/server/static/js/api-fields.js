// The API reference's tables of fields, generated from JSON schemas.

import { h, renderInlineCode } from "./dom.js";

const MAX_DEPTH = 3;
const formatLimit = (prefix, unit) => (value) =>
  [prefix, value.toLocaleString("en"), unit].filter(Boolean).join(" ");
const LIMIT_FORMATTERS = {
  minimum: formatLimit("at least"),
  maximum: formatLimit("at most"),
  minLength: formatLimit("length at least"),
  maxLength: formatLimit("at most", "characters"),
  minItems: formatLimit("length at least"),
  maxItems: formatLimit("at most", "items"),
};

export class FieldTables {
  constructor(namedSchemas) {
    this.namedSchemas = namedSchemas;
  }

  /** Return `schema` with its reference resolved, and merged with its variant if it is nullable. */
  resolve({ $ref, anyOf, ...schema } = {}) {
    if ($ref) return { ...this.namedSchemas[$ref.split("/").at(-1)], ...schema };
    if (!anyOf) return schema;
    const variants = anyOf.filter(({ type }) => type !== "null");
    const isNullable = variants.length < anyOf.length;
    const base = variants.length > 1 ? { variants } : this.resolve(variants[0]);
    return { ...base, ...schema, isNullable };
  }

  renderParameters(parameters) {
    const rows = parameters.map(({ name, in: source, required, schema }) =>
      this.#renderRow(name, schema, [`in the ${source}`, ...this.#describeInput(schema, required)]),
    );
    return renderTable("Parameters", rows);
  }

  renderBody(schema) {
    return renderTable("Body", this.#renderFields(schema, true));
  }

  renderResponse(title, { description, content }) {
    const [[mediaType, { schema }]] = Object.entries(content);
    const note = schema?.$ref ? this.resolve(schema).description : description;
    const summary = h(
      "tr",
      h("td.faint", mediaType),
      h("td", { colspan: 2 }, renderInlineCode(note ?? "")),
    );
    return renderTable(title, [note && summary, this.#renderFields(schema, false)]);
  }

  /** Return a row for each field of `schema`, followed by those of the objects in that field. */
  #renderFields(schema, isInput, path = "", depth = 0) {
    const { items, additionalProperties, properties, required = [] } = this.resolve(schema);
    if (items) return this.#renderFields(items, isInput, `${path}[]`, depth);
    if (!properties && additionalProperties instanceof Object)
      return this.#renderFields(additionalProperties, isInput, `${path}.*`, depth);
    if (depth === MAX_DEPTH) return [];
    return Object.entries(properties ?? {}).flatMap(([name, field]) => {
      const fieldPath = path ? `${path}.${name}` : name;
      const notes = isInput
        ? this.#describeInput(field, required.includes(name))
        : [this.resolve(field).isNullable && "or null"];
      return [
        this.#renderRow(fieldPath, field, notes),
        ...this.#renderFields(field, isInput, fieldPath, depth + 1),
      ];
    });
  }

  #describeInput(field, isRequired) {
    const schema = this.resolve(field);
    const limits = Object.entries(LIMIT_FORMATTERS)
      // A larger maximum is only that of a 64-bit integer.
      .filter(([keyword]) => schema[keyword] <= Number.MAX_SAFE_INTEGER)
      .map(([keyword, format]) => format(schema[keyword]));
    if (isRequired) return ["required", ...limits];
    const hasDefault = schema.default != null;
    return [hasDefault ? `default ${JSON.stringify(schema.default)}` : "optional", ...limits];
  }

  #renderRow(name, schema, notes) {
    return h(
      "tr",
      h("td", h("code", name)),
      h("td.faint", [this.#formatType(schema), ...notes].filter(Boolean).join(", ")),
      h("td", renderInlineCode(this.resolve(schema).description ?? "")),
    );
  }

  #formatType(schema) {
    const { type = "any", items, variants, enum: choices } = this.resolve(schema);
    if (variants) return variants.map((variant) => this.#formatType(variant)).join(" or ");
    if (type === "array") return `list of ${this.#formatType(items)}`;
    return choices?.join(" | ") ?? type;
  }
}

const renderTable = (title, rows) =>
  rows.length > 0 && h("table.fields", h("caption", title), h("tbody", rows));
