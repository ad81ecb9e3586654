// Signing in, and asking the server.

const tabs = new BroadcastChannel(location.pathname);
const scope = new URL("static/", location.href).href;
const SIGN_IN = "Press Enter where `cyberine web` is running, and open the link that it prints.";
let token = null;
let holder = null;

export class Refusal extends Error {
  constructor(fact, hint, isOffline = false, isOutdated = false) {
    super(fact);
    Object.assign(this, { hint, isOffline, isOutdated });
  }
}

// Half of an emoji has no UTF-8, and would have the whole request refused.
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

export async function request(path, { body, signal, bearer = token } = {}) {
  let reply;
  try {
    reply = await fetch(`.${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${bearer}` },
      body: body && JSON.stringify(body, wellFormed),
      credentials: "omit",
      signal,
    });
  } catch {
    const hint =
      "Runs go on without it. If it is running, check any tunnel. " +
      "If it has stopped, copy what you have not sent, start it, and open its new link.";
    throw new Refusal("`cyberine web` does not answer", hint, true);
  }
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Refusal("this tab is not signed in", SIGN_IN, true);
  if (reply.status === 404) throw new Refusal("there is no such page", "Go back to the board.");
  const said = await reply.json().catch(() => ({}));
  const hint = said.hint ?? "The terminal may say why.";
  throw new Refusal(said.error ?? "the request failed", hint, false, reply.status === 412);
}

// Exchanges a link for the token. Without one, asks the other tabs and the service worker.
export async function signIn(link) {
  const reply = link && (await request("/session", { body: {}, bearer: link }).catch(() => null));
  if (reply) keep(await reply.json());
  else if (!token) await askForToken();
  if (!token && link) {
    const warning = "If the terminal reports a sign-in that was not yours, stop it and start again.";
    throw new Refusal("this link has been used, or has expired", `${SIGN_IN} ${warning}`);
  }
}

function keep(given) {
  token = given;
  installHolder().catch(() => {}); // without it, a reload needs a new link
}

// Waits three seconds at most. A later answer, from a busy machine, still signs the tab in.
function askForToken() {
  return new Promise((resolve) => {
    const take = ({ data }) => {
      if (data && !token) keep(data);
      if (token) resolve();
    };
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = take;
    tabs.addEventListener("message", take);
    tabs.postMessage(null);
    const found = navigator.serviceWorker?.getRegistration(scope);
    found?.then((one) => one?.active?.postMessage(null, [port2]));
    setTimeout(resolve, 3000);
  });
}

async function installHolder() {
  for (const one of await navigator.serviceWorker.getRegistrations()) {
    if (one.scope !== scope) await one.unregister();
  }
  holder = await navigator.serviceWorker.register("static/token_holder.js");
  handOver();
}

function handOver() {
  (holder?.active ?? holder?.waiting ?? holder?.installing)?.postMessage(token);
}

tabs.addEventListener("message", ({ data }) => !data && token && tabs.postMessage(token));
// The browser stops an idle worker within a minute, and the token goes with it.
addEventListener("beforeunload", handOver);
addEventListener("pagehide", handOver);
