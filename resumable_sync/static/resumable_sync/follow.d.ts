export type RequestOptions = {
    headers?: HeadersInit | (() => HeadersInit | Promise<HeadersInit>);
    credentials?: RequestCredentials;
    signal?: AbortSignal;
};
export type FollowOptions = {
    /**
     * Each chunk, in the formats "events" and "json".
     */
    onText?: (text: string) => void;
    /**
     * Each event of a "framed" source.
     */
    onEvent?: (event: {
        event: string;
        data: string;
    }) => void;
    /**
     * The text was replaced: clear what you show.
     */
    onReset?: () => void;
    /**
     * Called when the status changes.
     */
    onStatus?: (status: "live" | "reconnecting") => void;
    /**
     * Where the text that has been passed on ends, for `after`.
     */
    onCursor?: (cursor: string) => void;
    /**
     * A snapshot's cursor.
     */
    after?: string;
};
export type Options = RequestOptions & FollowOptions;
export type End = {
    state: "done" | "failed" | "cancelled" | "lost";
    message?: string;
    saved?: false;
};
export type Listed = {
    id: number | string;
    state: string;
    url: string;
};
/**
 * Resolves with the data of the `end` event. Rejects if `signal` aborts or a callback throws, and with an
 * error that has a `status` if the server refuses or sends no event stream.
 * @param {string | URL} url
 * @param {Options} [options]
 * @returns {Promise<End>}
 */
export declare function follow(url: string | URL, options?: Options): Promise<End>;
/**
 * Polls a model's list route while the page is visible. `onChange` is called at first, when the list changes,
 * and when the page is shown again or the server is back. Resolves when `signal` aborts, and rejects with an
 * error that has a `status` if the server refuses.
 * @param {string | URL} url
 * @param {RequestOptions & {onChange: (streams: Listed[]) => unknown}} options
 * @returns {Promise<void>}
 */
export declare function watch(url: string | URL, options: RequestOptions & {
    onChange: (streams: Listed[]) => unknown;
}): Promise<void>;
/**
 * A `fetch` for other people's clients. A stream of ours reaches them as one unbroken body, whatever happens to
 * the connection. If its text is replaced, that body fails with an error named `StreamRestarted`.
 * @param {RequestInfo | URL} input
 * @param {RequestInit} [init]
 * @returns {Promise<Response>}
 */
export declare function resumableFetch(input: RequestInfo | URL, init?: RequestInit): Promise<Response>;
