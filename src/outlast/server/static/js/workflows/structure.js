// Arranges a workflow's steps into sequences and concurrent branches.
//
// The journal records no dependencies, so they are inferred. Steps that are open at the same time
// form a stage, and a new step continues the branch whose step finished last. A `map` has one
// branch for each item. Stages and maps are both groups: items whose `branches` are lists of items.

export const MAX_COLUMNS = 4;

export class WorkflowStructure {
  /** `items` is the view model's list, which receives the top-level stages. */
  constructor(items, isProgram = false) {
    this.isProgram = isProgram; // the run executes a model's Python
    this.root = createScope(items);
  }

  addStep(step, mapItems = []) {
    let scope = this.root;
    let enclosingGroups = [];
    for (const { map_id: mapId, index, size } of mapItems) {
      const map = scope.maps.get(mapId) ?? addMap(scope, mapId, size, step);
      if (!map.scopes.has(index)) map.scopes.set(index, createScope((map.branches[index] = [])));
      enclosingGroups = [...enclosingGroups, map.stage, map];
      scope = map.scopes.get(index);
    }
    addToStage(scope, step);
    step.groups = [...enclosingGroups, step.stage];
    for (const group of step.groups) group.steps.push(step);
    this.setOpen(step, true);
  }

  setOpen(step, isOpen) {
    for (const item of [step, ...step.groups]) {
      item.openCount = (item.openCount ?? 0) + (isOpen ? 1 : -1);
      if (!item.openCount) item.stage?.idleBranches.push(item.branch);
    }
  }
}

const createScope = (items) => ({ items, maps: new Map(), stage: null });

const createGroup = ({ key, run, at }, keySuffix, fields) => ({
  kind: "group",
  key: `${key} ${keySuffix}`,
  run,
  at,
  branches: [],
  steps: [],
  ...fields,
});

function addMap(scope, mapId, size, firstStep) {
  const map = createGroup(firstStep, `map ${mapId}`, { size, scopes: new Map() });
  scope.maps.set(mapId, map);
  addToStage(scope, map);
  return map;
}

function addToStage(scope, item) {
  if (!scope.stage?.openCount) {
    scope.stage = createGroup(item, "stage", { idleBranches: [] });
    scope.items.push(scope.stage);
  }
  const { branches, idleBranches } = scope.stage;
  let branch = idleBranches.pop();
  while (branch?.at(-1).openCount) branch = idleBranches.pop();
  if (!branch) branches.push((branch = []));
  branch.push(Object.assign(item, { stage: scope.stage, branch }));
}

/** Return a group's branches. Those of a `map` are sparse until every item has started. */
export const listBranches = (group) => group.branches.filter(Boolean);

const isWide = (group) => (group.size ?? group.branches.length) > MAX_COLUMNS;

/** Return true if the group has a node of its own, which folds it. */
export const isFanOut = (group) => Boolean(group.size) || isWide(group);

export const isFolded = (group) => isFanOut(group) && (group.isFolded ?? isWide(group));

export function toggleGroup(group) {
  group.isFolded = !isFolded(group);
}

/** Return the items in order, with each group that is not a fan-out replaced by its members. */
export const flattenStages = (items) =>
  items.flatMap((item) =>
    item.kind === "group" && !isFanOut(item) ? flattenStages(item.branches.flat()) : item,
  );
