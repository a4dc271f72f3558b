// Reading the server's routes. The browser asks for a key once, and then sends it by itself.

export async function read(route, query = {}) {
  // The page's own URL may hold the key, which fetch refuses.
  const url = new URL(`v1/${route}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(60_000) }).catch(() => {
    throw new Error("The server does not answer. This page goes on when it is back.");
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

export const routeOf = (id) => `runs/${encodeURIComponent(id)}`;
