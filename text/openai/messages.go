package openai

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lockstep/text/chat"
)

func readMessages(b *fields) (messages []chat.Message) {
	room := maxMessages
	if list := b.take("messages"); list.IsArray() {
		b.each("messages", list, func(m *fields) { messages = append(messages, readMessage(m, &room)) })
	} else if list.Exists() {
		b.refuse(CodeInvalid, "messages", "must be a list of objects, not %.40s", list.Raw)
	}
	if len(messages) == 0 {
		b.refuse(CodeInvalid, "messages", "is missing or empty; a request with a prompt needs the url %s", CompletionsURL)
	}
	return messages
}

var roles = []string{"system", "developer", "user", "assistant", "tool"}

// takeRoom counts a message or a text part against maxMessages.
func takeRoom(b *fields, room *int) {
	if *room--; *room < 0 && b.failure == nil {
		b.failure = Refuse(CodeInvalid, "messages", `"messages" has more than the limit of %d messages and text parts`, maxMessages)
	}
}

func readMessage(m *fields, room *int) chat.Message {
	takeRoom(m, room)
	m.take("parsed") // the openai library's reading of the content
	message := chat.Message{Role: value(read[string](m, "role", "a string")), Name: value(read[string](m, "name", "a string"))}
	if !slices.Contains(roles, message.Role) {
		m.refuse(CodeInvalid, "role", "must be one of %s", strings.Join(roles, ", "))
	}
	content := m.take("content")
	m.refuseRest()
	if message.Content = content.Str; content.Type == gjson.String {
		return message
	}
	if !content.IsArray() {
		m.refuse(CodeInvalid, "content", "must be a string or a list of text parts")
	}
	var texts []string
	m.each("content", content, func(part *fields) {
		takeRoom(part, room)
		if kind := value(read[string](part, "type", "a string")); kind != "text" {
			part.refuse(CodeUnsupported, "type", "%.40q is not supported, only \"text\"", kind)
		}
		text := read[string](part, "text", "a string")
		if text == nil {
			part.refuse(CodeInvalid, "text", "is missing")
		}
		texts = append(texts, value(text))
	})
	message.Content = strings.Join(texts, "\n") // as vLLM joins them
	return message
}
