// The schedules page: each schedule's next and last runs, and its controls.

import { fetchJson } from "./api.js";
import { getServerTime } from "./clock.js";
import { showToast, withErrorToast } from "./dialogs.js";
import {
  coalesceCalls,
  h,
  renderButton,
  renderEmptyState,
  renderIfChanged,
  renderSkeleton,
} from "./dom.js";
import {
  buildPageLink,
  formatShortTime,
  formatTimeUntil,
  pluralize,
  renderBadge,
} from "./format.js";
import { renderHeader, setTitle } from "./header.js";
import { watchRunList } from "./socket.js";
import { renderCommandNotice } from "./unserved.js";

// A skipped tick, or a pause in another process, changes no run.
const POLL_INTERVAL_MILLISECONDS = 2000;

export function renderSchedulesPage({ signal }) {
  const body = h(".schedules", renderSkeleton(4));
  const cards = new Map();

  function renderSchedules({ schedules }) {
    for (const schedule of schedules) {
      if (!cards.has(schedule.name)) cards.set(schedule.name, new ScheduleCard(loadSchedules));
      cards.get(schedule.name).update(schedule);
    }
    const names = schedules.map(({ name }) => name);
    renderIfChanged(body, names, () =>
      names.length
        ? names.map((name) => cards.get(name).element)
        : renderEmptyState(
            "calendar",
            "No schedules yet",
            "Define a `Schedule` next to an agent or a workflow, and pass that file as `--agent`.",
          ),
    );
  }

  const loadSchedules = coalesceCalls(() =>
    fetchJson("api/schedules").then(renderSchedules, (error) =>
      renderIfChanged(body, error.message, () =>
        renderEmptyState("alert", "The schedules can't be listed", error.message),
      ),
    ),
  );
  const timer = setInterval(loadSchedules, POLL_INTERVAL_MILLISECONDS);
  signal.addEventListener("abort", () => clearInterval(timer));
  setTitle("Schedules");
  watchRunList(loadSchedules, signal);
  loadSchedules();
  return h(".page", renderHeader(h("h1", "Schedules")), h(".scroller", h(".wide", body)));
}

/** The parts are updated separately, so that a tick does not replace a button during a click. */
class ScheduleCard {
  #title = h(".schedule-title");
  #buttons = h(".buttons");
  #facts = h("dl.schedule-facts");
  #notice = h("div");
  #error = h("p.problem");
  element = h(
    "section.schedule",
    h("header", this.#title, this.#buttons),
    this.#facts,
    this.#notice,
    this.#error,
  );

  constructor(onChange) {
    this.onChange = onChange;
  }

  update(schedule) {
    const { name, target, is_paused: isPaused, served, run_command: command, error } = schedule;
    this.element.ariaLabel = name;
    renderIfChanged(this.#title, [target, isPaused], () => [
      h("h2.cut", name),
      target !== name && h("span.cut.faint", target),
      isPaused && renderBadge("cancelled", "Paused"),
    ]);
    renderIfChanged(this.#buttons, [isPaused, served], () => this.#renderButtons(schedule));
    const relativeTime = schedule.next_at && describeNextTick(schedule.next_at);
    renderIfChanged(this.#facts, [schedule, relativeTime], () => renderFacts(schedule));
    const explanation = "This server does not serve this schedule. To run it now, use:";
    renderIfChanged(this.#notice, command, () => command && renderCommandNotice(explanation, command));
    this.#error.textContent = error;
  }

  #renderButtons({ name, is_paused: isPaused, served }) {
    const sendAction = withErrorToast(async (action) => {
      await fetchJson(`api/schedules/${encodeURIComponent(name)}/${action}`, { method: "POST" });
      if (action === "run") showToast(`Started ${name}`);
      await this.onChange();
    });
    return [
      isPaused
        ? renderButton("Resume", () => sendAction("resume"), { iconName: "play" })
        : renderButton("Pause", () => sendAction("pause"), { iconName: "pause" }),
      Object.assign(
        renderButton("Run now", () => sendAction("run"), { iconName: "bolt" }),
        { disabled: !served },
      ),
    ];
  }
}

function renderFacts(schedule) {
  const { cron, timezone, next_at: nextAt, last_run: lastRun } = schedule;
  const formatTime = (timestamp) => formatShortTime(timestamp, timezone);
  const lastSkip = schedule.last_skipped_at && `last at ${formatTime(schedule.last_skipped_at)}`;
  const facts = {
    Schedule: [h("code", cron), timezone],
    "Next run": nextAt ? [formatTime(nextAt), describeNextTick(nextAt)] : ["None"],
    "Last run": lastRun
      ? [
          h("a", { href: buildPageLink("runs", lastRun.id) }, formatTime(lastRun.scheduled_at)),
          schedule.last_status
            ? renderBadge(schedule.is_last_run_sleeping ? "sleeping" : schedule.last_status)
            : "not in the journal",
        ]
      : ["None yet"],
    Skipped: [pluralize(schedule.skipped_count, "tick"), lastSkip || "while a run was open"],
    Missed: [pluralize(schedule.missed_count, "tick"), "while nothing served it"],
  };
  return Object.entries(facts).map(([name, [value, caption]]) =>
    h("div", h("dt", name), h("dd", value), h("dd.faint", caption)),
  );
}

const describeNextTick = (timestamp) =>
  timestamp < getServerTime() - 60 ? "overdue: nothing serves it" : formatTimeUntil(timestamp);
