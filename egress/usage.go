package egress

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
)

const (
	maxKeyBytes = 48
	// maxUsageDepth is the deepest nesting of objects and arrays at which a count is looked for.
	maxUsageDepth = 8
	// endOfStream is the last event of OpenAI's streams.
	endOfStream = "[DONE]"
)

// A countStage says how much of a call the counts that have come so far cover.
type countStage int

const (
	noCount countStage = iota
	// startCount is from before any output, as in Anthropic's first event.
	startCount
	// runningCount covers the call only if the answer is known to have ended.
	runningCount
	finalCount
)

// Paths are keys joined by dots. Arrays add nothing to a path.
var (
	// wrappers are the keys under which a stream's events describe the whole call.
	wrappers = []string{"message.", "response.", "delta.", "x_groq.", "interaction."}
	// usagePaths lead to the counts of a whole call.
	usagePaths = []string{"usage.", "usageMetadata.", "amazon-bedrock-invocationMetrics.", "meta."}
	// stepPaths lead to the counts of each step of a call, which the counts of the whole call may leave out.
	stepPaths = []string{"usage.iterations.", "usage_breakdown.models.usage.", "predictions.embeddings.statistics."}
	textKeys  = []string{
		"text", "content", "delta", "partial_json", "arguments", "thinking", "reasoning", "reasoning_content",
		"completion", "response", "generation", "outputText",
	}
)

// A usageScanner finds the model and the token counts in a response, in bounded memory. It ignores what is between
// objects, so it reads an object, an array or lines of objects, and server-sent events. What the model writes is in
// strings or under other paths, so it cannot be mistaken for a count.
type usageScanner struct {
	model string
	stage countStage
	// whole holds the counts under usagePaths, and steps the sums of those under stepPaths.
	whole, steps counts
	// textBytes measures the output, for an estimate.
	textBytes int64
	// isStream is set once there has been more than white space outside an object.
	isStream bool
	// endMatched is the number of bytes of endOfStream that have just been read, and hasEnded says that all were.
	endMatched int
	hasEnded   bool
	event      scannedEvent

	depth int
	// keys holds the last key at each depth, or "" for an array.
	keys                [maxUsageDepth]string
	inString, isEscaped bool
	// expectsValue is set between a colon and the start of its value.
	expectsValue, isValue, inNumber bool
	// text is the start of the last string or number, and length is that string's full length.
	text   []byte
	length int64
}

// A scannedEvent is what is known of the outermost object that is being read.
type scannedEvent struct {
	stage countStage
	steps counts
	// mayContinue says that more output may follow the event's count, if it is part of a stream.
	mayContinue bool
}

// tokens returns the cost that the response has stated so far.
func (s *usageScanner) tokens() Tokens {
	whole, steps := s.whole.tokens(), s.steps.tokens()
	return Tokens{
		Input:  max(whole.Input, steps.Input),
		Cached: max(whole.Cached, steps.Cached),
		Output: max(whole.Output, steps.Output),
	}
}

// takeHeader reads the counts in a response's header. They are not final, since the body may list further steps.
func (s *usageScanner) takeHeader(header http.Header) {
	for name, f := range headerFigures {
		if n := parseCount(header.Get(name)); n > 0 {
			s.whole.raise(f, n)
			s.stage = runningCount
		}
	}
}

func (s *usageScanner) Write(p []byte) (int, error) {
	for _, c := range p {
		switch {
		case s.inString:
			s.continueString(c)
		case s.inNumber && strings.IndexByte("0123456789.eE+-", c) >= 0:
			s.keep(c)
		case c == ' ', c == '\t', c == '\r', c == '\n':
		case s.depth > 0, c == '{':
			s.takeSyntax(c)
		default:
			s.takeFraming(c)
		}
	}
	return len(p), nil
}

func (s *usageScanner) keep(c byte) {
	if len(s.text) < maxModelName {
		s.text = append(s.text, c)
	}
}

// takeFraming consumes one byte between objects. It notes endOfStream, since clients hang up as soon as they see it.
func (s *usageScanner) takeFraming(c byte) {
	s.isStream = true
	if c != endOfStream[s.endMatched] {
		s.endMatched = 0
		return
	}
	s.endMatched = (s.endMatched + 1) % len(endOfStream)
	if s.endMatched == 0 {
		s.hasEnded = true
	}
}

// takeSyntax consumes one byte of an object, outside any string.
func (s *usageScanner) takeSyntax(c byte) {
	if s.inNumber {
		s.inNumber = false
		s.takeNumber()
	}
	switch {
	case c == '"':
		s.inString = true
		s.isValue = s.expectsValue
		s.text = s.text[:0]
		s.length = 0
	case c == ':':
		s.setKey(string(s.text[:min(len(s.text), maxKeyBytes)]))
	case c == '{', c == '[':
		if s.depth == 2 && s.keys[0] == "choices" {
			s.event.mayContinue = true
		}
		s.depth++
		s.setKey("")
	case c == '}', c == ']':
		s.depth--
		if s.depth == 0 {
			s.endEvent()
		}
	case s.expectsValue && '0' <= c && c <= '9':
		s.inNumber = true
		s.text = append(s.text[:0], c)
	}
	s.expectsValue = c == ':'
}

func (s *usageScanner) setKey(key string) {
	if s.depth <= maxUsageDepth {
		s.keys[s.depth-1] = key
	}
}

// key returns the key of the value that has just been read, or "" if it is nested too deeply.
func (s *usageScanner) key() string {
	if s.depth > maxUsageDepth {
		return ""
	}
	return s.keys[s.depth-1]
}

// path returns the path of the value that has just been read, without its wrapper.
func (s *usageScanner) path() string {
	if s.depth > maxUsageDepth {
		return ""
	}
	keys := slices.DeleteFunc(slices.Clone(s.keys[:s.depth]), func(key string) bool { return key == "" })
	path, _ := cutAnyPrefix(strings.Join(keys, "."), wrappers)
	return path
}

func cutAnyPrefix(text string, prefixes []string) (after string, found bool) {
	for _, prefix := range prefixes {
		if after, found := strings.CutPrefix(text, prefix); found {
			return after, true
		}
	}
	return text, false
}

// continueString consumes one byte inside a string, or the closing quote.
func (s *usageScanner) continueString(c byte) {
	if c != '"' || s.isEscaped {
		s.isEscaped = c == '\\' && !s.isEscaped
		s.length++
		s.keep(c)
		return
	}
	s.inString = false
	switch key := s.key(); {
	case !s.isValue, s.length == 0:
	case (key == "model" || key == "modelVersion") && s.path() == key:
		if json.Unmarshal(slices.Concat([]byte{'"'}, s.text, []byte{'"'}), &s.model) != nil {
			s.model = string(s.text)
		}
	case slices.Contains(textKeys, key):
		s.textBytes += s.length
	}
}

// takeNumber records the number that has just been read, if it is a count.
func (s *usageScanner) takeNumber() {
	n := parseCount(string(s.text))
	path := s.path()
	f, isStep, ok := figureAt(path)
	if !ok || n == 0 {
		return
	}
	if isStep {
		s.event.steps.add(f, n)
		s.steps.raise(f, s.event.steps[f])
	} else {
		s.whole.raise(f, n)
	}
	s.event.stage = finalCount
	if s.keys[0] == "message" {
		s.event.stage = startCount
	}
	// Gemini may repeat its counts in every event.
	if s.keys[0] == "usageMetadata" || strings.HasSuffix(path, ".total_input_tokens") {
		s.event.mayContinue = true
	}
}

// figureAt returns the meaning of the number at a path, and whether it counts only one step of the call.
func figureAt(path string) (f figure, isStep, ok bool) {
	if name, found := cutAnyPrefix(path, stepPaths); found {
		f, ok = usageFigures[name]
		return f, true, ok
	}
	if name, found := cutAnyPrefix(path, usagePaths); found {
		f, ok = usageFigures[name]
		return f, false, ok
	}
	f, ok = bareFigures[path]
	return f, false, ok
}

// endEvent ends an outermost object.
func (s *usageScanner) endEvent() {
	stage := s.event.stage
	if s.isStream && s.event.mayContinue {
		stage = min(stage, runningCount)
	}
	s.stage = max(s.stage, stage)
	s.event = scannedEvent{}
}
