// Asks the picker again and again, and knows how old its last answer is and why.

const TIMEOUT_MS = 10_000;
const PATIENCE_MS = 2500; // After this long, an answer that has not come is news.
const TOKEN_REFUSED = "The picker refused the admin token. Reload the page to give it again.";

class Failure extends Error {
  constructor(state, message, status) {
    super(message);
    Object.assign(this, { state, status });
  }
}

const silence = () => new Failure("No answer", "The picker does not answer: it may be frozen or overloaded.");

export async function get(path) {
  let response;
  try {
    const options = { headers: { "x-requested-with": "fetch" }, signal: AbortSignal.timeout(TIMEOUT_MS) };
    // Built from the origin, since fetch refuses a page's address that has a password in it.
    response = await fetch(location.origin + location.pathname + path, options);
    if (response.ok) return await response.json();
  } catch (error) {
    if (error.name === "TimeoutError") throw silence();
    throw new Failure("No connection", "The picker cannot be reached: it may have stopped.");
  }
  const { status } = response;
  if (status === 401) throw new Failure("Token refused", TOKEN_REFUSED, status);
  throw new Failure(`Error ${status}`, await response.text().catch(() => ""), status);
}

export class Feed {
  value = null;
  isPaused = false;
  #answeredAtMs = null;
  #askedAtMs = null; // Null unless an answer is awaited.
  #failure = null;

  constructor(path, everyMs, onChange) {
    Object.assign(this, { path, everyMs, onChange });
  }

  get age_s() {
    return this.#answeredAtMs == null ? null : (Date.now() - this.#answeredAtMs) / 1000;
  }

  /** Why the value is not fresh, if the picker is the cause. */
  get failure() {
    const isOverdue = this.#askedAtMs != null && Date.now() - this.#askedAtMs > PATIENCE_MS;
    return this.#failure ?? (isOverdue ? silence() : null);
  }

  async run() {
    if (!this.isPaused && !document.hidden) await this.#ask();
    setTimeout(() => this.run(), this.everyMs);
  }

  async #ask() {
    this.#askedAtMs = Date.now();
    try {
      const value = await get(this.path);
      this.#failure = null;
      if (this.isPaused) return;
      this.value = value;
      this.#answeredAtMs = Date.now();
    } catch (failure) {
      this.#failure = failure;
    } finally {
      this.#askedAtMs = null;
    }
    queueMicrotask(this.onChange); // So that a fault in drawing does not stop the asking.
  }
}
