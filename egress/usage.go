package egress

import (
	"encoding/json"
	"slices"
)

const (
	maxUsageBytes = 8 << 10
	maxKeyBytes   = 32
	// maxCount keeps a server's figures from overflowing a sum.
	maxCount = 1 << 32
)

// A usageScanner finds the model and the token counts in a response, in bounded memory. It ignores everything
// between objects, so it reads both JSON and server-sent events of JSON. What the model writes is in strings or
// nested deeper, so it cannot be mistaken for a count.
type usageScanner struct {
	model  string
	tokens Tokens
	// hasTotal is false until the count of the output has come.
	hasTotal bool
	// textBytes measures the output, for an estimate.
	textBytes int64
	// plain, written and read make up Anthropic's input, and may come in different events.
	plain, written, read int64

	depth               int
	inString, isEscaped bool
	// expectsValue is set between a colon and the start of its value.
	expectsValue, isValue bool
	// text is the start of the last string, and length is that string's full length.
	text   []byte
	length int64
	// key is the last key at any depth, and outerKey the last key of the outermost object.
	key, outerKey string
	// usage is the object being collected, which began at usageDepth.
	usage      []byte
	usageDepth int
}

var (
	// wrappers are the keys under which a stream's events hold the whole answer.
	wrappers = []string{"message", "response"}
	textKeys = []string{
		"text", "content", "delta", "partial_json", "arguments", "thinking", "reasoning_content", "completion",
	}
)

func (s *usageScanner) Write(p []byte) (int, error) {
	for _, c := range p {
		if s.usageDepth > 0 && len(s.usage) < maxUsageBytes {
			s.usage = append(s.usage, c)
		}
		if s.inString {
			s.continueString(c)
		} else if s.depth > 0 || c == '{' {
			s.takeSyntax(c)
		}
	}
	return len(p), nil
}

// isAtCallLevel reports whether the scanner is in an object that describes the call itself.
func (s *usageScanner) isAtCallLevel() bool {
	return s.depth == 1 || s.depth == 2 && slices.Contains(wrappers, s.outerKey)
}

// takeSyntax consumes one byte outside any string.
func (s *usageScanner) takeSyntax(c byte) {
	switch c {
	case ' ', '\t', '\r', '\n':
		return
	case '"':
		s.inString = true
		s.isValue = s.expectsValue
		s.text = s.text[:0]
		s.length = 0
	case ':':
		s.key = string(s.text[:min(len(s.text), maxKeyBytes)])
		if s.depth == 1 {
			s.outerKey = s.key
		}
	case '{', '[':
		if c == '{' && s.expectsValue && s.key == "usage" && s.usageDepth == 0 && s.isAtCallLevel() {
			s.usage = append(s.usage[:0], c)
			s.usageDepth = s.depth
		}
		s.depth++
	case '}', ']':
		s.depth--
		if s.usageDepth > 0 && s.depth == s.usageDepth {
			s.takeUsage()
			s.usageDepth = 0
		}
	}
	s.expectsValue = c == ':'
}

// continueString consumes one byte inside a string, or the closing quote.
func (s *usageScanner) continueString(c byte) {
	if c != '"' || s.isEscaped {
		s.isEscaped = c == '\\' && !s.isEscaped
		s.length++
		if len(s.text) < maxModelName {
			s.text = append(s.text, c)
		}
		return
	}
	s.inString = false
	switch {
	case !s.isValue:
	case s.key == "model" && s.isAtCallLevel() && len(s.text) > 0:
		if json.Unmarshal(slices.Concat([]byte{'"'}, s.text, []byte{'"'}), &s.model) != nil {
			s.model = string(s.text)
		}
	case slices.Contains(textKeys, s.key):
		s.textBytes += s.length
	}
}

// takeUsage adds the counts in a complete usage object, under Anthropic's or OpenAI's names.
func (s *usageScanner) takeUsage() {
	type details struct {
		Cached int64 `json:"cached_tokens"`
	}
	var u struct {
		Input         int64   `json:"input_tokens"`
		Prompt        int64   `json:"prompt_tokens"`
		Output        int64   `json:"output_tokens"`
		Completion    int64   `json:"completion_tokens"`
		Written       int64   `json:"cache_creation_input_tokens"`
		Read          int64   `json:"cache_read_input_tokens"`
		InputDetails  details `json:"input_tokens_details"`
		PromptDetails details `json:"prompt_tokens_details"`
	}
	if json.Unmarshal(s.usage, &u) != nil {
		return
	}
	// A stream's counts are running totals.
	raise := func(total *int64, counts ...int64) { *total = max(*total, min(slices.Max(counts), maxCount)) }
	raise(&s.plain, u.Input, u.Prompt)
	raise(&s.written, u.Written)
	raise(&s.read, u.Read)
	raise(&s.tokens.Cached, u.Read, u.InputDetails.Cached, u.PromptDetails.Cached)
	raise(&s.tokens.Output, u.Output, u.Completion)
	s.tokens.Input = s.plain + s.written + s.read
	// Anthropic's first event has a usage object too, from before any output.
	isAtTheStart := s.usageDepth == 2 && s.outerKey == "message"
	if !isAtTheStart && s.tokens.Input+s.tokens.Output > 0 {
		s.hasTotal = true
	}
}
