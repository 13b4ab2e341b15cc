// The browser's side of the forms: their controls' present values, their storage, and what must
// outlive a render. A render resets each control, and may replace it or reuse it for another key.
// So the focus is put back, and so is whatever was typed while the server made the render.
(() => {
  const versions = {}; // by form: the render that is on the page
  const edits = {}; // by form: that render's values, once one has changed
  const typed = {}; // by form and id: what the user last entered in a control, and when
  const unsettled = new Map(); // by form whose render has just come: when its values were read
  let focused = null; // the control that had the focus last, with its form and its id

  const idOf = (element) => element?.closest?.("[id^='key-'], #more, #picker")?.id;
  const placeOf = (control) => ({ form: control.closest("[id^='form-']")?.id, id: idOf(control) });
  const controlAt = (form, id) =>
    document.querySelector(`#${form} #${CSS.escape(id)} :is(input, textarea)`);
  const valueOf = (control) => (control.type === "checkbox" ? control.checked : control.value);

  function note({ form, id }, value) {
    (typed[form] ??= {})[id] = { value, at: performance.now() };
  }

  function refocus(form) {
    const isFree = [document.body, focused?.control].includes(document.activeElement);
    if (focused?.form !== form || !isFree) return;
    const control = controlAt(form, focused.id);
    if (!control) {
      focused.control.blur();
      focused = null;
    } else if (control !== document.activeElement) {
      control.focus({ preventScroll: true });
      // A dropdown opens when it gets the focus.
      control.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape", bubbles: true }));
    }
  }

  function retype(form, since) {
    for (const [id, { value, at }] of Object.entries(typed[form] ?? {})) {
      const control = controlAt(form, id);
      if (!control || at <= since || valueOf(control) === value) continue;
      // Text in a dropdown that has been left may only have narrowed its list.
      if (control.role && control !== document.activeElement) continue;
      if (control.type === "checkbox") {
        control.click();
      } else {
        control.value = value;
        control.dispatchEvent(new Event("input", { bubbles: true }));
      }
    }
  }

  function settle() {
    for (const [form, readAt] of unsettled) {
      refocus(form);
      retype(form, readAt);
    }
  }

  function catchKey(event) {
    if (!event.isTrusted) return;
    settle();
    const control = focused?.control;
    if (!control || control.isConnected || control.type === "checkbox") return;
    // Its replacement is not there yet.
    if (event.key.length === 1 && !event.ctrlKey && !event.metaKey) {
      note(focused, (control.value += event.key));
      event.preventDefault();
    }
  }

  document.addEventListener("keydown", catchKey, { capture: true });
  document.addEventListener("input", ({ target, isTrusted }) => {
    if (isTrusted && idOf(target)) note(placeOf(target), valueOf(target));
  });
  document.addEventListener("focusin", ({ target }) => {
    focused = idOf(target) ? { control: target, ...placeOf(target) } : null;
  });
  // Not on focusout: Gradio's dropdown drops the focus by itself when Enter chooses.
  document.addEventListener("pointerdown", () => (focused = null));
  // A pasted config fills the form at once, as a typed one does when its box is left.
  document.addEventListener("paste", ({ target }) => {
    if (idOf(target) === "key-other_keys") {
      setTimeout(() => target.dispatchEvent(new FocusEvent("blur")), 50);
    }
  });

  window.rtForms = {
    // `readAt` is null if the render's values came from elsewhere, such as a restored run.
    rendered(form, version, readAt) {
      versions[form] = version;
      delete edits[form];
      unsettled.set(form, readAt ?? Infinity);
      requestAnimationFrame(() => {
        settle();
        unsettled.delete(form);
      });
    },
    // Gives a new text each time, which triggers the listeners of the box that it is put in.
    edited(form, version, names, values) {
      if (versions[form] === version) {
        edits[form] = Object.fromEntries(names.map((name, index) => [name, values[index]]));
      }
      return String(Math.random());
    },
    read: (form) =>
      JSON.stringify({
        controls: edits[form] ?? {},
        at: performance.now(),
        typing_in: idOf(document.activeElement)?.replace("key-", "") ?? null,
      }),
    store: (form, text) => localStorage.setItem(`raytune-llm-${form}`, text),
    recall: (form) => localStorage.getItem(`raytune-llm-${form}`) ?? "",
  };
})();
