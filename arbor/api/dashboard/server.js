// Calls the server's routes. No code here handles the API key: the browser asks for it once, and then
// sends it with each request.

// Only reads time out. Finishing a run can take minutes, and hanging up would abandon it.
const READ_TIMEOUT_MILLISECONDS = 60_000;

export const NO_ANSWER = "The server does not answer. This page goes on when it is back.";

async function call(route, request) {
  // A relative URL would inherit any user:key@ in the page's own URL, and fetch refuses such a URL.
  const url = new URL(`v1/${route}`, location.origin + location.pathname);
  const response = await fetch(url, request).catch(() => {
    throw new Error(NO_ANSWER);
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const fromProxy = `${NO_ANSWER} Something in its place, such as a proxy, sent status ${response.status}.`;
  throw new Error(body?.error?.message ?? fromProxy, { cause: response.status });
}

export const read = (route, query = {}) =>
  call(`${route}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(READ_TIMEOUT_MILLISECONDS) });

export function ignoreNotFound(error) {
  if (error.cause !== 404) throw error;
}

export const remove = (route) => call(route, { method: "DELETE" });

export const post = (route, body) =>
  call(route, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

export const routeOf = (id) => `runs/${encodeURIComponent(id)}`;

export const aliasRouteOf = (name) => `aliases/${encodeURIComponent(name)}`;

/**
 * Wraps an async function so that its calls never overlap, and a slow server gets no pile of requests.
 * Calls made while it runs are merged into one later call, with the newest arguments.
 */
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
