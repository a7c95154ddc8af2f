// Keeps what was typed into a form in the tab's history, for a reload and for the Back button.

const KEPT = "[name]:not([type=hidden], [type=password])";

/** A secret is never kept, and a browser lets no page choose a file again. */
export function keepDraft(form) {
  const fields = [...form.querySelectorAll(KEPT)];
  const isTicked = ({ type }) => type === "radio" || type === "checkbox";
  const key = (field) => (isTicked(field) ? `${field.name}=${field.value}` : field.name);
  const property = (field) => (isTicked(field) ? "checked" : "value");

  for (const field of fields) {
    const kept = history.state?.draft?.[key(field)];
    if (kept !== undefined) field[property(field)] = kept;
    if (kept && field.closest("details")) field.closest("details").open = true;
  }
  const save = () => {
    const draft = Object.fromEntries(fields.map((field) => [key(field), field[property(field)]]));
    history.replaceState({ ...history.state, draft }, "");
  };
  for (const kind of ["change", "submit"]) form.addEventListener(kind, save);
}
