// The conversation, and what its user can do to it. A turn joins it only once it has been answered in full.

import { model } from "../parts/connection.js";
import { sendOnEnter } from "../parts/elements.js";
import { fill, tabStore } from "../parts/saved.js";
import { runTool } from "../parts/tool.js";
import { contextMeter, editorCard, messageCard } from "./chat_cards.js";
import { getReply } from "./chat_reply.js";

const FOLLOWING = 160; // the page follows a reply unless it has been scrolled up by more pixels than this

// `entries` are the messages, and replies have figures too. `answered` is the last request that was, `parts` has its
// tokens, `editing` is the open editor's message and text, and `unanswered` is a new question that is on its way.
const emptyChat = () => ({ entries: [], answered: null, parts: null, editing: null, unanswered: "" });
const lastQuestion = (entries) => entries.findLastIndex(({ message }) => message.role === "user");

export default function (view) {
  const { form, out } = view;
  let chat = tabStore.get("chat") ?? emptyChat();
  let busy = false;

  /** If the browser's store is full, the prompts' texts are what can best be spared. */
  function save() {
    if (!tabStore.set("chat", chat))
      tabStore.set("chat", JSON.parse(JSON.stringify(chat, (key, value) => (key === "pieces" ? null : value))));
  }

  function following(change) {
    const page = document.documentElement;
    const atEnd = page.scrollHeight - page.scrollTop - page.clientHeight < FOLLOWING;
    change();
    if (atEnd && view.shown) page.scrollTop = page.scrollHeight;
  }

  function showContext(parts = chat.parts) {
    out.context.replaceChildren(...(parts && model ? contextMeter(parts, model.context) : []));
  }

  function card(entry, index, entries) {
    if (!busy && chat.editing?.index === index) {
      const keepText = (text) => update({ editing: { index, text } }, false);
      const resend = index <= lastQuestion(entries) && { "Send again": sendAgain };
      return editorCard(chat.editing.text, keepText, {
        ...resend,
        Save: () => update({ entries: edited(), editing: null }),
        Cancel: () => update({ editing: null }),
      });
    }
    const removal = entry.message.role === "user" && { Remove: () => remove(index) };
    const actions = busy || chat.editing ? {} : { Edit: () => edit(index), ...removal };
    return messageCard(entry, index, actions, index === entries.length - 1);
  }

  function show(entries = chat.entries) {
    const focused = [...out.log.children].findIndex((each) => each.contains(document.activeElement));
    out.log.replaceChildren(...entries.map(card));
    if (focused >= 0)
      Object.assign(out.log.children[focused] ?? out.log, { tabIndex: -1 }).focus({ preventScroll: true });
    form.send.disabled = form.clear.disabled = busy;
    showContext();
  }

  function update(changes, redraw = true) {
    chat = { ...chat, ...changes };
    save();
    if (redraw) show();
  }

  function edit(index) {
    update({ editing: { index, text: chat.entries[index].message.content } });
    out.log.querySelector("textarea").focus();
  }

  function edited() {
    const { index, text } = chat.editing;
    return chat.entries.with(index, {
      ...chat.entries[index],
      message: { ...chat.entries[index].message, content: text },
    });
  }

  /** A question goes with all that answered it. */
  function remove(index) {
    const next = chat.entries.findIndex(({ message }, place) => place > index && message.role === "user");
    update({ entries: chat.entries.toSpliced(index, next < 0 ? Infinity : next - index), parts: null });
  }

  function giveBackQuestion() {
    if (chat.unanswered) fill(form.message, [chat.unanswered, form.message.value].filter(Boolean).join("\n"));
    update({ unanswered: "" }, false);
  }

  const converse = view.task(async (server, entries) => {
    const settings = {
      system: form.system.value,
      tools: form.tools.checked,
      think: form.think.checked,
      longest: form.longest.valueAsNumber,
    };
    let { answered, parts } = chat;
    busy = true;
    try {
      do {
        show([...entries, { message: { role: "assistant" } }]);
        if (view.shown) document.documentElement.scrollTop = document.documentElement.scrollHeight;
        const [thought, words] = out.log.lastChild.querySelectorAll(".said");
        const onProgress = (message, counts) =>
          following(() => {
            [thought.textContent, words.textContent] = [message.reasoning_content, message.content];
            showContext((parts = counts));
          });
        const reply = await getReply(
          server,
          { ...settings, messages: entries.map(({ message }) => message) },
          answered,
          onProgress,
        );
        const results = reply.message.tool_calls.map((call) => ({ message: runTool(call) }));
        [entries, answered] = [
          [...entries, { message: reply.message, figures: reply.figures }, ...results],
          reply.answered,
        ];
      } while (entries.at(-1).message.role === "tool");
      update({ entries, answered, parts, editing: null, unanswered: "" }, false);
    } finally {
      busy = false;
      giveBackQuestion();
      following(show);
    }
  });

  /** All that follows the edited message stays, and the last question is answered afresh. */
  function sendAgain() {
    if (form.longest.reportValidity()) converse(edited().slice(0, lastQuestion(chat.entries) + 1));
  }

  form.onsubmit = () => {
    const content = form.message.value;
    if (busy || !content.trim()) return;
    update({ unanswered: content }, false);
    fill(form.message, "");
    converse([...(chat.editing ? edited() : chat.entries), { message: { role: "user", content } }]);
  };
  form.clear.onclick = () => update(emptyChat());
  sendOnEnter(form.message, form.send);
  view.forEachModel(({ reasons, chats }) => {
    [form.think.parentElement.hidden, out.untrained.hidden] = [!reasons, chats];
    showContext();
  });
  giveBackQuestion(); // if the page was reloaded in the middle of a turn
  show();
}
