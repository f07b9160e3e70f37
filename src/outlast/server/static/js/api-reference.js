// The API reference page, rendered from the OpenAPI document.

import { FieldTables } from "./api-fields.js";
import { downloadFile, fetchJson } from "./api.js";
import { withErrorToast } from "./dialogs.js";
import {
  h,
  renderButton,
  renderEmptyState,
  renderInlineCode,
  renderSkeleton,
  setChildren,
} from "./dom.js";
import { renderHeader, setTitle } from "./header.js";
import { renderCopyButton } from "./rendering.js";
import { StreamingMarkdown } from "./streaming-markdown.js";
import { getToken } from "./token.js";
import { getViewOptions, setViewOptions } from "./view-state.js";

const baseUrl = location.origin + location.pathname;
const EXAMPLE = `\`\`\`bash
curl ${baseUrl}api/runs -H "Authorization: Bearer $OUTLAST_TOKEN" \\
  --json '{"prompt": "What is 17 * 23?", "id": "first"}'
curl "${baseUrl}api/runs/first?wait=60" -H "Authorization: Bearer $OUTLAST_TOKEN"
\`\`\``;

export function renderReferencePage({ config }) {
  const body = h("div", renderSkeleton(8));
  fetchJson("openapi.json").then(
    (document) => setChildren(body, renderSections(document)),
    (error) =>
      setChildren(body, renderEmptyState("alert", "The reference can't be shown", error.message)),
  );
  setTitle("API");
  const downloadButton = renderButton(
    "openapi.json",
    withErrorToast(() => downloadFile("openapi.json", "openapi.json")),
    { kind: "quiet", iconName: "download" },
  );
  return h(
    ".page",
    renderHeader(h("h1.grow", "HTTP API"), downloadButton),
    h(".scroller", h(".column.reference", renderTokenLocation(config), body)),
  );
}

function renderTokenLocation({ token_file: tokenFile }) {
  const source = tokenFile
    ? ["This server's is in the file ", h("code", tokenFile)]
    : renderInlineCode("This server's was set by `OUTLAST_TOKEN` or `create_app(token=)`");
  return h(
    ".prose.token-source",
    h(
      "p",
      "All that these pages do, a script can do. Each request carries the token. ",
      source,
      ", and follows ",
      h("code", "#token="),
      " in the link that it printed.",
    ),
    renderCopyButton(getToken, "Copy the token"),
  );
}

function renderSections({ info, paths, components }) {
  const tables = new FieldTables(components.schemas);
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, details]) => ({ path, method, ...details })),
  );
  const groups = [...Map.groupBy(operations, ({ tags }) => tags[0])].sort(
    ([a], [b]) => (b === "Runs") - (a === "Runs"),
  );
  return [
    new StreamingMarkdown(`${EXAMPLE}\n\n${info.description}`).element,
    groups.map(([tag, taggedOperations]) => [
      h("h2", tag),
      h(
        ".sheet",
        taggedOperations.map((operation) => renderOperation(operation, tables)),
      ),
    ]),
    h("h2", "Errors"),
    h(".sheet", tables.renderResponse("Any route", operations[0].responses["4XX"])),
  ];
}

const listOpenOperations = () => getViewOptions().get("open")?.split(" ") ?? [];

function renderOperation(operation, tables) {
  const { method, path, description, parameters = [], requestBody, responses } = operation;
  const id = `${method}${path}`;
  const ontoggle = ({ target }) => {
    if (!target.isConnected) return;
    const otherIds = listOpenOperations().filter((otherId) => otherId !== id);
    setViewOptions({ open: (target.open ? [...otherIds, id] : otherIds).join(" ") });
  };
  const summary = h(
    "summary",
    h(`span.method.${method}`, method),
    h("code", path),
    h("span.cut.faint", description.replaceAll("`", "")),
  );
  return h(
    "details.operation",
    { open: listOpenOperations().includes(id), ontoggle },
    summary,
    new StreamingMarkdown(description).element,
    tables.renderParameters(parameters),
    tables.renderBody(requestBody?.content["application/json"].schema),
    tables.renderResponse("Response", responses[200]),
  );
}
