// <resumable-stream>, as the template tag renders it.

customElements.get("resumable-stream") ?? customElements.define("resumable-stream", class extends HTMLElement {});
