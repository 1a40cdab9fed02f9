package audit

import (
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/sandbox/sandbox/internal/text/redact"
)

const (
	// minEmbedded is the shortest guessed value that is masked inside a word. A shorter value is part of too many words.
	minEmbedded = 6
	// minRemembered and minLearned are the shortest credentials, in a variable and in an argument, that
	// are masked in later records too. A shorter credential is masked only beside its label.
	minRemembered = 4
	minLearned    = 8
	// maxGuessedValue bounds a guessed value that is remembered. Each line of a longer value is remembered by itself.
	maxGuessedValue = 16 << 10
	// maxGuessedBytes bounds what Guessed returns, which a memory snapshot stores with its key.
	maxGuessedBytes = 64 << 10
)

// masks holds the values that a log keeps out of its records. A masks value is never changed, only replaced.
// Each list has its own bound, so many commands cannot push out a secret or one of the sandbox's variables.
type masks struct {
	// secrets are known to be secret.
	secrets hidden
	// ofSandbox and ofCommands are guessed to be secret, from the name of a variable or from the value's shape.
	ofSandbox, ofCommands hidden
}

// ownFields are the fields of a Record that hold the library's own words and digests, which a guess must not mask.
var ownFields = []string{
	"Op", "Change", "SHA256", "Mode", "Snapshot", "Killed", "Sandbox", "Provider", "Isolation", "Image", "ImageID",
	"Limits", "Observer", "Coverage", "Detail", "Options", "Secrets",
}

// guess returns the spans of text that are probably credentials. The text is from the named field of a record, and
// in a list it follows previous.
func (c *cleaner) guess(field, previous, text string) []redact.Span {
	if slices.Contains(ownFields, field) {
		return nil
	}
	spans := append(c.ofSandbox.find(text), c.ofCommands.find(text)...)
	spans = slices.DeleteFunc(spans, func(s redact.Span) bool {
		return s.End-s.Start < minEmbedded && !isWholeWord(text, s)
	})
	if field == "Args" {
		return append(spans, redact.InArgument(previous, text)...)
	}
	spans = append(spans, redact.Credentials(text)...)
	if field == "Host" && c.isAllowed {
		return beforeDomain(spans, text)
	}
	return spans
}

// isWholeWord reports whether the span s of text has no letter or digit next to it.
func isWholeWord(text string, s redact.Span) bool {
	isInWord := func(at int) bool {
		return 0 <= at && at < len(text) && (unicode.IsLetter(rune(text[at])) || unicode.IsDigit(rune(text[at])))
	}
	return !isInWord(s.Start-1) && !isInWord(s.End)
}

// beforeDomain trims spans to what lies before the last two labels of host. Whoever names a command's
// variables could otherwise have the log mask where the guest connects to.
func beforeDomain(spans []redact.Span, host string) (kept []redact.Span) {
	lastDot := max(0, strings.LastIndexByte(host, '.'))
	domain := max(0, strings.LastIndexByte(host[:lastDot], '.'))
	for _, span := range spans {
		if span.Start < domain {
			kept = append(kept, redact.Span{Start: span.Start, End: min(span.End, domain)})
		}
	}
	return kept
}

// changeMasks replaces the log's masks with a copy that change has edited.
func (l *openLog) changeMasks(change func(*masks)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	next := *l.masks.Load()
	change(&next)
	l.masks.Store(&next)
}

// withGuesses returns h with values added. If there are too many values, the last ones are kept.
func (h hidden) withGuesses(values []string) hidden {
	for _, value := range values[max(0, len(values)-maxHidden):] {
		if len(value) <= maxGuessedValue {
			h = h.with(value)
		}
	}
	return h
}

// secretsIn returns the values, or parts of values, in env that look like credentials.
func secretsIn(env map[string]string) (values []string) {
	for _, name := range slices.Sorted(maps.Keys(env)) {
		values = append(values, redact.InVariable(name, env[name])...)
	}
	return slices.DeleteFunc(values, func(value string) bool { return len(value) < minRemembered })
}

// HideSandboxEnv keeps out of all later records the values in env whose names or shapes show them to be secret.
func (l *openLog) HideSandboxEnv(env map[string]string) {
	values := secretsIn(env)
	l.changeMasks(func(m *masks) { m.ofSandbox = m.ofSandbox.withGuesses(values) })
}

// HideCommandEnv is like HideSandboxEnv, for one command's variables.
func (l *openLog) HideCommandEnv(env map[string]string) { l.hideForCommands(secretsIn(env)) }

// hideArguments remembers the credentials in a caller's command, which its children may use without their labels.
// Nothing is learned from the processes that a guest starts, or the guest could choose what the log leaves out.
func (l *openLog) hideArguments(args []string) {
	var values []string
	previous := ""
	for _, arg := range args {
		for _, span := range redact.InArgument(previous, arg) {
			values = append(values, arg[span.Start:span.End])
		}
		previous = arg
	}
	// A script is full of lines such as "token = word", and short words must stay readable in other records.
	l.hideForCommands(slices.DeleteFunc(values, func(value string) bool { return len(value) < minLearned }))
}

// hideForCommands adds values to the guesses from commands.
func (l *openLog) hideForCommands(values []string) {
	if len(values) > 0 {
		l.changeMasks(func(m *masks) { m.ofCommands = m.ofCommands.withGuesses(values) })
	}
}

// Guessed returns the values that are masked for their names or shapes: the sandbox's, and then the latest commands'.
func (l *openLog) Guessed() (values [][]byte) {
	m := l.masks.Load()
	room := maxGuessedBytes
	for _, forms := range slices.Backward(slices.Concat(m.ofCommands, m.ofSandbox)) {
		if value := forms[0]; len(value) <= room {
			values = append(values, []byte(value))
			room -= len(value)
		}
	}
	return values
}

// HideGuessed masks the values that Guessed returned for another run, whose processes or files this run has inherited.
func (l *openLog) HideGuessed(values [][]byte) {
	var texts []string
	for _, value := range slices.Backward(values) {
		texts = append(texts, string(value))
	}
	l.hideForCommands(texts)
}
