// A service worker that holds the token in memory while the page reloads. Every kind of storage
// that a browser offers is written to the home directory, which a job may be able to read.

let token = null;

self.onmessage = (event) => {
  token = event.data ?? token;
  event.ports[0]?.postMessage(token);
};
