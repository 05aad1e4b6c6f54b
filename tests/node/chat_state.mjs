// What a UI framework would give the AI SDK's chat to keep its messages in.
export function chatState(messages = []) {
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => state.messages.push(message),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
    snapshot: structuredClone,
  };
  return state;
}
