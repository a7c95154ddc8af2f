// Signing in and out.

import { KEY, request } from "./client.js";
import { confirm, refresh, showSignIn, toast } from "./navigation.js";

// A link's code is in the fragment, which reaches no server's log.
const LINK = "#sign-in=";

export async function signInWithToken(token) {
  try {
    await signIn({ token });
  } catch (error) {
    throw error.reason === "BAD_TOKEN" ? new Error("That token is wrong, or revoked.") : error;
  }
}

/** Gives false if the URL is no sign-in link. */
export async function signInWithLink() {
  if (!location.hash.startsWith(LINK)) return false;
  const code = location.hash.slice(LINK.length);
  history.replaceState(null, "", location.pathname + location.search);
  try {
    await signIn({ code }).catch(async (error) => {
      if (error.reason !== "SIGNED_IN") throw error;
      await ((await confirm(error.message)) ? signIn({ code, replace: "yes" }) : refresh());
    });
  } catch (error) {
    if (localStorage.getItem(KEY)) await refresh().then(() => toast(error.message));
    else await showSignIn(error.message);
  }
  return true;
}

/** Even if the service is away, this browser loses the key. */
export async function signOut() {
  try {
    await request("/console/sign-out", { method: "POST" });
  } finally {
    localStorage.removeItem(KEY);
    await showSignIn();
  }
}

async function signIn(fields) {
  const body = new URLSearchParams(fields);
  const response = await request("/console/sign-in", { method: "POST", body });
  localStorage.setItem(KEY, (await response.json()).key);
  await refresh();
}
