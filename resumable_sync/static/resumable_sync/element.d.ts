/** The element that the template tag renders. */
export declare class ResumableStream extends HTMLElement {
    #private;
    static observedAttributes: string[];
    /**
     * Replaces the plain rendering of every element, as for Markdown. It gets the whole text.
     * @type {((text: string, element: ResumableStream) => void) | null}
     */
    static get render(): ((text: string, element: ResumableStream) => void) | null;
    static set render(value: ((text: string, element: ResumableStream) => void) | null);
    /** The text so far. */
    get text(): string;
    /**
     * Stops the answer, and tries again while the server is away. Resolves with whether this call has stopped it.
     * @returns {Promise<boolean>}
     */
    stop(): Promise<boolean>;
    /** @ignore */
    connectedCallback(): void;
    /** @ignore */
    disconnectedCallback(): void;
    /**
     * A page that morphs the element changes its attributes and its text together, so read them all again.
     * @ignore
     * @param {string} name
     * @param {string | null} before
     * @param {string | null} now
     */
    attributeChangedCallback(name: string, before: string | null, now: string | null): void;
}
