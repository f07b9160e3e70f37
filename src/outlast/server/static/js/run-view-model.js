// Folds a run's events into display items: messages, replies with their calls, a workflow's
// groups of steps, and notices.

import { buildEventNotice, buildFailureNotice } from "./event-notices.js";
import { WorkflowStructure } from "./workflows/structure.js";

const MAX_LIVE_OUTPUT_EVENTS = 2000;
// These can be stored during a model request. Any other event precedes the next request.
const CONCURRENT_EVENT_TYPES = [
  "message_sent",
  "overridden",
  "renamed",
  "noted",
  "cancel_requested",
  "request_failed",
];

export class RunViewModel {
  seq = 0;
  step = 0;
  items = [];
  importedMessages = []; // the `history` that precedes the prompt
  calls = new Map();
  workflow = null; // a WorkflowStructure, if the run is a workflow's
  #openCalls = new Set();
  notes = {};
  liveEvents = []; // from the model request in progress
  requestSeq = 0; // the request in progress includes the messages up to this `seq`
  nextModel = null; // a model that was selected, and is not yet in `info`
  usage = null; // the server's totals by agent and by model
  #failures = []; // the `request_failed` events that have no notice yet
  #replySeconds = new Map(); // by `seq`
  info = null;
  error = null;
  isIdle = false;
  isLoaded = false;
  version = 0; // incremented on stored events and status changes

  constructor(id) {
    this.id = id;
  }

  applyMessage({ type, events = [], info, metrics, at_rest, error }) {
    this.error = error ?? null;
    this.#replySeconds = new Map(metrics?.reply_seconds);
    for (const event of events) this.applyEvent(event);
    if (metrics) this.#applyMetrics(metrics);
    if (info) this.info = { ...this.info, ...info };
    if (info || error) this.version++;
    if (type === "run" || info) this.isIdle = Boolean(at_rest);
    this.isLoaded ||= this.seq >= this.info?.seq;
  }

  #applyMetrics({ calls, agents, models, children }) {
    this.usage = { agents, models, children };
    for (const [id, { seconds, attempt_seconds: attemptSeconds }] of Object.entries(calls)) {
      const call = this.calls.get(id);
      call.seconds = seconds;
      attemptSeconds.forEach((value, index) => (call.attempts[index].seconds = value));
      call.version++;
    }
  }

  dropLatestLiveEvents() {
    for (const holder of [this, ...this.calls.values()])
      holder.liveEvents = holder.liveEvents.filter((event) => event.seq < this.seq);
  }

  get status() {
    return this.info?.status;
  }

  get openCalls() {
    return [...this.#openCalls];
  }

  isWaitingForSignal(name) {
    return this.#openCalls
      .values()
      .some((call) => call.stepKind === "signal" && call.name === name);
  }

  getLiveText(type) {
    return this.liveEvents.reduce(
      (text, event) => (event.type === type ? text + event.text : text),
      "",
    );
  }

  applyEvent(event) {
    const call = this.calls.get(event.call_id);
    switch (event.type) {
      case "retrying":
        this.liveEvents = [event];
        return;
      case "text_delta":
      case "reasoning_delta":
      case "notice":
        this.liveEvents.push(event);
        return;
      case "tool_output":
        if (call && !call.result && call.liveEvents.push(event) > MAX_LIVE_OUTPUT_EVENTS)
          call.liveEvents.shift();
        return;
      case "tool_call_delta": // a call is shown once its reply is stored
      case "child_event": // a sub-agent has its own subscription
        return;
    }
    if (event.seq !== this.seq + 1) return;
    this.seq = event.seq;
    if (!CONCURRENT_EVENT_TYPES.includes(event.type)) {
      this.#addFailureNotice();
      this.requestSeq = event.seq;
    }
    if (call) this.applyCallEvent(call, event);
    else this.applyRunEvent(event);
  }

  addItem(item, { seq, at }) {
    this.items.push(
      Object.assign(item, { key: `${this.id} ${seq}`, run: this.id, step: this.step, seq, at }),
    );
    return item;
  }

  #applyRequestFailure(event) {
    const attempt = this.#failures.push(event);
    if (event.delay === undefined) this.#addFailureNotice();
    // A page gets no live event from another process's run.
    else this.liveEvents = [{ ...event, type: "retrying", attempt }];
  }

  /** Add one notice for a model's consecutive failures, before the messages it has not read. */
  #addFailureNotice() {
    const failures = this.#failures.splice(0);
    if (!failures.length) return;
    const event = failures.at(-1);
    const unreadItems = this.#removeItemsAfter(this.requestSeq);
    const item = this.addItem({ kind: "note", event, ...buildFailureNotice(failures) }, event);
    item.seq = this.requestSeq;
    this.items.push(...unreadItems);
  }

  #removeItemsAfter(lastSeq) {
    return this.items.splice(this.items.findLastIndex(({ seq }) => seq <= lastSeq) + 1);
  }

  applyRunEvent(event) {
    const notice = buildEventNotice(event, this);
    switch (event.type) {
      case "run_started":
      case "message_sent":
        if (event.history) this.importedMessages = event.history;
        if (event.is_workflow) this.workflow = new WorkflowStructure(this.items, event.is_program);
        this.addItem(
          {
            kind: "user",
            text: event.prompt ?? event.text,
            images: event.images ?? [],
            attachments: event.attachments,
          },
          event,
        );
        break;
      case "model_replied":
        this.applyReply(event);
        break;
      case "request_failed":
        this.#applyRequestFailure(event);
        break;
      case "step_scheduled":
        this.applyStep(event);
        break;
      case "workflow_ended":
        if (event.output) this.addItem({ kind: "output", text: event.output }, event);
        break;
      case "agent_set":
        this.setup = event.setup;
        this.nextModel = null;
        break;
      case "overridden":
        this.nextModel = event.models?.[0].spec ?? this.nextModel;
        break;
      case "run_forked":
        // A fork drops the messages that its last copied reply had not read.
        if (event.step && this.lastReply) {
          const laterItems = this.items.splice(this.items.indexOf(this.lastReply) + 1);
          this.items.push(...laterItems.filter(({ kind }) => kind !== "user"));
        }
        break;
      case "noted":
        this.notes[event.key] = event.value;
        break;
      case "run_resumed":
        for (const call of this.openCalls) {
          const attempt = call.attempts.at(-1);
          if (attempt && !attempt.end && !call.child)
            Object.assign(attempt, { end: attempt.at, crashed: true });
          // An agent enters its waiting child runs again, and a workflow only those that can go on.
          if (!this.workflow && call.pending.some(({ call_id }) => call_id !== call.id))
            call.pending = [];
          call.liveEvents = [];
          call.version++;
        }
        this.liveEvents = [];
        break;
      case "run_finished":
        this.liveEvents = [];
        this.applyAnswer(event);
        break;
      case "child_run_started":
        if (this.items.some(({ children }) => children?.includes(event.child))) return;
    }
    if (notice) this.addItem({ kind: "note", event, ...notice }, event);
  }

  applyAnswer(event) {
    const { lastReply } = this;
    const isRepeated = lastReply?.is_withheld && lastReply.text === event.answer;
    if (lastReply && (event.answer ? isRepeated : event.status === "completed"))
      lastReply.isAnswer = true;
    if (!event.answer) return;
    const emptyReply = { kind: "reply", usage: {}, seconds: 0, calls: [], notices: [] };
    const fields = { text: event.answer, is_withheld: false, isAnswer: true, isRepeated };
    const item = this.addItem({ ...(isRepeated ? lastReply : emptyReply), ...fields }, event);
    item.key += " answer";
  }

  #addCall(id, { name, arguments: callArguments = {}, unreadable }, { at }) {
    const call = {
      kind: "call",
      key: `${this.id} ${id}`,
      run: this.id,
      step: this.step,
      at,
      id,
      name,
      arguments: callArguments,
      unreadable,
      seconds: null,
      attempts: [],
      children: [],
      pending: [],
      decisions: [],
      checks: [],
      liveEvents: [],
      version: 0,
    };
    this.calls.set(id, call);
    this.#openCalls.add(call);
    return call;
  }

  #setOpen(call, isOpen) {
    if (isOpen) this.#openCalls.add(call);
    else this.#openCalls.delete(call);
    this.workflow?.setOpen(call, isOpen);
  }

  applyStep(event) {
    this.step++;
    const step = Object.assign(this.#addCall(event.call_id, event, event), {
      stepKind: event.kind,
      stepKey: event.key,
      mapItem: event.maps?.at(-1),
      wakeAt: event.wake_at,
      waitSeconds: event.wake_at - event.at,
    });
    this.workflow.addStep(step, event.maps);
  }

  applyReply(event) {
    this.step++;
    this.#openCalls.clear();
    const calls = (event.reply.tool_calls ?? []).map((toolCall) =>
      this.#addCall(toolCall.call_id, toolCall, event),
    );
    const reply = {
      kind: "reply",
      text: "",
      usage: {},
      ...event.reply,
      seconds: this.#replySeconds.get(event.seq),
      is_withheld: event.is_withheld,
      is_cached: event.is_cached,
    };
    const notices = this.liveEvents
      .filter(({ type, total }) => type === "notice" && !total)
      .map(({ text }) => text);
    // The model reads a message that arrived during the request after this reply.
    const unreadItems = this.#removeItemsAfter(event.seen ?? event.seq);
    this.lastReply = this.addItem({ ...reply, calls, notices }, event);
    for (const item of unreadItems) this.items.push(Object.assign(item, { step: this.step }));
    this.liveEvents = [];
  }

  applyCallEvent(call, event) {
    const attempt = call.attempts.at(-1);
    const endAttempt = (error) =>
      attempt && !attempt.end && Object.assign(attempt, { end: event.at, error });
    call.version++;
    switch (event.type) {
      case "tool_started":
        endAttempt();
        call.attempts.push({ at: event.at });
        Object.assign(call, { child: event.child, pending: [], childWait: null });
        if (event.child) call.children = [event.child];
        break;
      case "child_run_started":
        if (!call.children.includes(event.child)) call.children.push(event.child);
        break;
      case "call_rewritten":
        call.originalArguments ??= call.arguments;
        Object.assign(call, { name: event.name, arguments: event.arguments, isRewritten: true });
        break;
      case "call_suspended":
        endAttempt();
        break;
      case "child_waiting":
        endAttempt();
        call.childWait = { needsInput: event.needs_input ?? true, wakeAt: event.wake_at };
        break;
      case "step_reopened":
        // A timeout starts again, unless the step was only cancelled.
        if (call.wakeAt && call.result.outcome !== "cancelled")
          call.wakeAt = event.at + call.waitSeconds;
        call.result = null;
        this.#setOpen(call, true);
        break;
      case "attempt_failed":
        endAttempt(event.error);
        break;
      case "tool_finished":
        endAttempt(event.outcome ? event.output : undefined);
        Object.assign(call, { result: { outcome: "ok", ...event }, pending: [], liveEvents: [] });
        this.#setOpen(call, false);
        break;
      case "approval_requested":
        endAttempt();
        call.pending = event.pending;
        break;
      case "checked":
        call.checks.push(event);
        break;
      case "child_woke":
        Object.assign(call, { pending: [], childWait: null, hasChildInput: true });
        break;
      case "call_approved":
      case "call_denied":
        this.applyDecision(call, event);
    }
  }

  applyDecision(call, event) {
    const isSameToolApproval = (other) =>
      other.name === call.name && other.pending[0]?.reason === "approval" && !other.child;
    for (const other of new Set([
      call,
      ...(event.always ? this.openCalls.filter(isSameToolApproval) : []),
    ])) {
      other.decisions.push(event);
      other.pending = [];
      other.version++;
    }
    if (event.arguments)
      Object.assign(call, {
        originalArguments: call.originalArguments ?? call.arguments,
        arguments: event.arguments,
      });
  }
}
