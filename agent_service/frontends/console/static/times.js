// Writes each <time> as its distance from now.

const UNITS = [
  [86_400, "d"],
  [3600, "h"],
  [60, "min"],
];
const FAR_SECONDS = 30 * 86_400;
const date = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const exact = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });

export function showTimes(root) {
  for (const element of root.querySelectorAll("time[datetime]")) {
    const moment = new Date(element.dateTime);
    const text = relative(moment);
    if (element.textContent !== text) element.textContent = text;
    element.title ||= exact.format(moment);
  }
}

function relative(moment) {
  const ahead = (moment - Date.now()) / 1000;
  if (Math.abs(ahead) > FAR_SECONDS) return date.format(moment);
  const [seconds, unit] = UNITS.find(([length]) => Math.abs(ahead) >= length) ?? [];
  if (!unit) return ahead > 5 ? "in a moment" : "just now";
  const distance = `${Math.floor(Math.abs(ahead) / seconds)} ${unit}`;
  return ahead > 0 ? `in ${distance}` : `${distance} ago`;
}
