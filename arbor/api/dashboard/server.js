// Calling the server's routes. The browser asks for a key once, and then sends it by itself.

const TIMEOUT_MILLISECONDS = 60_000;

export const NO_ANSWER = "The server does not answer. This page goes on when it is back.";

async function call(route, request) {
  // The page's own URL may hold the key, which fetch refuses.
  const url = new URL(`v1/${route}`, location.origin + location.pathname);
  const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
  const response = await fetch(url, { ...request, signal }).catch(() => {
    throw new Error(NO_ANSWER);
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const foreign = `${NO_ANSWER} Something in its place, such as a proxy, sent status ${response.status}.`;
  throw new Error(body?.error?.message ?? foreign, { cause: response.status });
}

export const read = (route, query = {}) => call(`${route}?${new URLSearchParams(query)}`);

export const remove = (route) => call(route, { method: "DELETE" });

export const post = (route, body) =>
  call(route, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

export const routeOf = (id) => `runs/${encodeURIComponent(id)}`;

/** Calls that come while `work` is under way become one more call after it, with the last one's arguments. */
export function oneAtATime(work) {
  let [running, next] = [null, null];
  async function drain() {
    try {
      while (next) {
        const taken = next;
        next = null;
        await work(...taken);
      }
    } finally {
      running = null;
    }
  }
  return (...given) => {
    next = given;
    return (running ??= drain());
  };
}
