// The browser's side of the forms: their controls' present values, their storage, and the focus.
(() => {
  const versions = {}; // by form: the render that is on the page
  const edits = {}; // by form: that render's values, once one has changed
  let focused = null; // the form and the id of the control that had the focus last
  const idOf = (element) => element?.closest?.("[id^='key-'], #more, #picker")?.id;

  document.addEventListener("focusin", ({ target }) => {
    focused = { form: target.closest("[id^='form-']")?.id, id: idOf(target) };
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
    rendered(form, version) {
      versions[form] = version;
      delete edits[form];
      requestAnimationFrame(() => {
        if (focused?.form !== form || !focused.id || document.activeElement !== document.body) return;
        const block = document.querySelector(`#${form} #${CSS.escape(focused.id)}`);
        const control = block?.querySelector("input, textarea");
        control?.focus({ preventScroll: true });
        // A dropdown opens when it gets the focus.
        control?.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape", bubbles: true }));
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
        typing_in: idOf(document.activeElement)?.replace("key-", "") ?? null,
      }),
    store: (form, text) => localStorage.setItem(`raytune-llm-${form}`, text),
    recall: (form) => localStorage.getItem(`raytune-llm-${form}`) ?? "",
  };
})();
