package redact

import (
	"regexp"
	"slices"
	"strings"
)

// A Span is the bytes of a text from Start up to End.
type Span struct{ Start, End int }

// A tokenShape is a credential that its issuer marks with a prefix.
type tokenShape struct {
	prefix string
	// least is the fewest bytes that follow the prefix.
	least int
	// punctuation lists the bytes that may follow the prefix, besides letters and digits.
	punctuation string
}

var tokenShapes = []tokenShape{
	// GitHub and GitLab
	{"ghp_", 20, ""}, {"gho_", 20, ""}, {"ghu_", 20, ""}, {"ghs_", 20, ""}, {"ghr_", 20, ""}, {"github_pat_", 20, "_"},
	{"glpat-", 16, "_-."}, {"glrt-", 16, "_-."}, {"gldt-", 16, "_-."},
	// Model providers and sandboxes
	{"sk-", 20, "_-"}, {"hf_", 30, ""}, {"gsk_", 30, ""}, {"xai-", 30, ""}, {"r8_", 30, ""}, {"pplx-", 30, ""},
	{"e2b_", 30, ""},
	// Clouds
	{"AKIA", 16, ""}, {"ASIA", 16, ""}, {"AIza", 30, "_-"}, {"ya29.", 20, "_-."}, {"GOCSPX-", 20, "_-"},
	{"dop_v1_", 30, ""}, {"hvs.", 20, "_-"}, {"tskey-", 20, "-"},
	// Package registries
	{"npm_", 30, ""}, {"pypi-AgE", 30, "_-"}, {"dckr_pat_", 20, "_-"}, {"rubygems_", 30, ""},
	// Slack, Stripe, SendGrid, Shopify and age
	{"xoxb-", 10, "-"}, {"xoxp-", 10, "-"}, {"xoxa-", 10, "-"}, {"xoxr-", 10, "-"}, {"xoxs-", 10, "-"},
	{"xapp-", 10, "-"}, {"hooks.slack.com/services/", 20, "/"},
	{"sk_live_", 16, ""}, {"sk_test_", 16, ""}, {"rk_live_", 16, ""}, {"rk_test_", 16, ""}, {"whsec_", 20, "+/"},
	{"SG.", 40, "_-."}, {"shpat_", 30, ""}, {"AGE-SECRET-KEY-1", 30, ""},
	// JSON web tokens
	{"eyJ", 30, "_-."},
}

const (
	// minCredential is the shortest value that is worth masking. A shorter one is a switch or a count.
	minCredential = 4
	// minUnlabelled is the shortest value that is taken for a credential where its context leaves doubt.
	minUnlabelled = 16
	// maxName bounds the search for the name before "=" or ":".
	maxName = 128
)

// Credentials finds what is a credential by its shape or by its label: a token with a well-known prefix, a
// private key in PEM, a URL's password, or the value of a variable, flag, header or field that [IsSecretName].
// The spans may overlap. The time taken is linear in the text, which may be a guest's.
func Credentials(text string) []Span {
	if len(text) < minCredential {
		return nil
	}
	return slices.Concat(prefixedTokens(text), privateKeys(text), urlPasswords(text),
		namedValues(text), flagValues(text))
}

// InArgument is [Credentials] for one of a command's arguments, which the previous argument may label.
func InArgument(previous, argument string) []Span {
	spans := Credentials(argument)
	if start, ok := valueOfFlag(previous, argument); ok {
		spans = append(spans, Span{start, len(argument)})
	}
	return spans
}

// InVariable returns the texts that give away a secret in a variable. If the name says that the variable is
// secret, they are the value and each of its lines. Any variable may hold [Credentials].
func InVariable(name, value string) (found []string) {
	value = strings.TrimSpace(value)
	if IsSecretName(name) && couldBeSecret(value) {
		found = append(found, value)
		for line := range strings.Lines(value) {
			line = strings.TrimSpace(line)
			if len(line) >= minUnlabelled && line != value {
				found = append(found, line)
			}
		}
		if start := afterScheme(value, 0); start > 0 {
			found = append(found, value[start:])
		}
	}
	for _, span := range Credentials(value) {
		found = append(found, value[span.Start:span.End])
	}
	return found
}

var (
	plainPath      = regexp.MustCompile(`^[.~]{0,2}/[a-z0-9_./-]*$`)
	shellReference = regexp.MustCompile(`^\$([A-Za-z_]+\d?$|[({])`)
	plainWords     = []string{"true", "false", "none", "null", "enabled", "disabled", "default", "required"}
)

// couldBeSecret rules out switches, paths, and a shell's references to a secret.
func couldBeSecret(value string) bool {
	return len(value) >= minCredential && !slices.Contains(plainWords, strings.ToLower(value)) &&
		!plainPath.MatchString(value) && !shellReference.MatchString(value)
}

// isSecretInText is couldBeSecret for a named value in free text. There a lone word such as "key" or "pass"
// usually means something else, so its value must be long.
func isSecretInText(name, value string) bool {
	if slices.Contains(secretWords, strings.TrimLeft(name, "-")) && len(value) < minUnlabelled {
		return false
	}
	return couldBeSecret(value)
}

// skip returns the end of the run of bytes that starts at from and that accept takes.
func skip(text string, from int, accept func(byte) bool) int {
	for from < len(text) && accept(text[from]) {
		from++
	}
	return from
}

func among(set string) func(byte) bool {
	return func(c byte) bool { return strings.IndexByte(set, c) >= 0 }
}

func notAmong(set string) func(byte) bool {
	return func(c byte) bool { return strings.IndexByte(set, c) < 0 }
}

// indexFrom is [strings.Index] from an offset on.
func indexFrom(text string, from int, part string) int {
	at := strings.Index(text[from:], part)
	if at < 0 {
		return -1
	}
	return from + at
}

// startsWord reports whether a word begins at that offset, or an escape such as %20 or \n ends there.
func startsWord(text string, at int) bool {
	return at == 0 || !isAlphanumeric(text[at-1]) || at >= 2 && text[at-2] == '\\' || at >= 3 && text[at-3] == '%'
}

// prefixedTokens finds the tokens that have one of tokenShapes.
func prefixedTokens(text string) (spans []Span) {
	for _, shape := range tokenShapes {
		isInToken := func(c byte) bool { return isAlphanumeric(c) || strings.IndexByte(shape.punctuation, c) >= 0 }
		for at := strings.Index(text, shape.prefix); at >= 0; {
			end := at + len(shape.prefix)
			if startsWord(text, at) {
				end = skip(text, end, isInToken)
			}
			isLongEnough := end-at >= len(shape.prefix)+shape.least
			// Any JSON in base64 starts as a web token does, but has no dots.
			if isLongEnough && (shape.prefix != "eyJ" || strings.Count(text[at:end], ".") >= 2) {
				spans = append(spans, Span{at, end})
			}
			at = indexFrom(text, end, shape.prefix)
		}
	}
	return spans
}

var privateKeyStart = regexp.MustCompile(`-----BEGIN [A-Z ]{0,32}PRIVATE KEY( BLOCK)?-----`)

// privateKeys finds what lies between a key's first and last lines, or the end of the text.
func privateKeys(text string) (spans []Span) {
	for from := 0; ; {
		match := privateKeyStart.FindStringIndex(text[from:])
		if match == nil {
			return spans
		}
		start := from + match[1]
		from = indexFrom(text, start, "-----END ")
		if from < 0 {
			from = len(text)
		}
		if from-start >= minUnlabelled {
			spans = append(spans, Span{start, from})
		}
	}
}

// urlPasswords finds the password in SCHEME://USER:PASSWORD@HOST, and a token in the place of the user.
func urlPasswords(text string) (spans []Span) {
	for at := strings.Index(text, "://"); at >= 0; {
		start := at + len("://")
		end := skip(text, start, notAmong("/?# \t\r\n\"'"))
		if length := strings.LastIndexByte(text[start:end], '@'); length > 0 {
			user, password, _ := strings.Cut(text[start:start+length], ":")
			if password != "" && !shellReference.MatchString(password) {
				spans = append(spans, Span{start + len(user) + 1, start + length})
			}
			if len(user) >= minUnlabelled && couldBeSecret(user) {
				spans = append(spans, Span{start, start + len(user)})
			}
		}
		at = indexFrom(text, end, "://")
	}
	return spans
}

func isInName(c byte) bool { return isAlphanumeric(c) || c == '_' || c == '-' }

// nameBefore returns the name that ends at end, which may be in quotes or have a space after it.
func nameBefore(text string, end int) (name string, start int) {
	head := strings.TrimRight(text[max(0, end-maxName):end], `"'\ `)
	start = len(head)
	for start > 0 && isInName(head[start-1]) {
		start--
	}
	return head[start:], max(0, end-maxName) + start
}

// namedValues finds the values in NAME=VALUE, "NAME": "VALUE" and NAME: VALUE.
func namedValues(text string) (spans []Span) {
	for at := skip(text, 0, notAmong("=:")); at < len(text); at = skip(text, at+1, notAmong("=:")) {
		name, nameStart := nameBefore(text, at)
		isFileName := text[at] == ':' && nameStart > 0 && (text[nameStart-1] == '/' || text[nameStart-1] == '.')
		if isFileName || !IsSecretName(name) { // as in "open /etc/passwd: permission denied"
			continue
		}
		start := at + 1
		if text[at] == ':' || text[at-1] == ' ' { // in a shell, NAME= and a space is an empty value
			start = skip(text, start, among(" \t"))
		}
		value := valueAt(text, start)
		isWholeText := nameStart == 0 && text[at] == '=' && value.Start == start && !strings.Contains(text, " ")
		if strings.HasSuffix(strings.ToLower(name), "cookie") && text[at] == ':' {
			value.End = skip(text, value.Start, notAmong("\"'\r\n"))
		} else if isWholeText { // the text is one argument, so shell punctuation does not end the value
			spans = appendIfSecret(spans, text, name, Span{start, len(text)})
		}
		isQuoted := text[value.Start-1] == '"' || text[value.Start-1] == '\''
		isCall := !isQuoted && strings.ContainsAny(text[value.Start:value.End], "([") // as in "token = next(words)"
		isPort := text[at] == ':' && value.Start == at+1 && value.End-value.Start <= len("65535")
		if !isCall && !isPort {
			spans = appendIfSecret(spans, text, name, value)
		}
		at = max(at, value.End-1)
	}
	return spans
}

// appendIfSecret appends value to spans if it looks like a secret under name.
func appendIfSecret(spans []Span, text, name string, value Span) []Span {
	if isSecretInText(name, text[value.Start:value.End]) {
		return append(spans, value)
	}
	return spans
}

// valueAt returns the quoted text or the word at start, without a scheme such as "Bearer".
func valueAt(text string, start int) Span {
	quoteAt := skip(text, start, among(`\`))
	if quoteAt < len(text) && (text[quoteAt] == '"' || text[quoteAt] == '\'') {
		start = afterScheme(text, quoteAt+1)
		end := skip(text, start, notAmong(text[quoteAt:quoteAt+1]))
		return Span{start, start + len(strings.TrimRight(text[start:end], `\`))}
	}
	start = afterScheme(text, start)
	return Span{start, skip(text, start, notAmong(" \t\r\n\"'`;&|<>)},\\"))}
}

// afterScheme skips the word before the credential in an Authorization header.
func afterScheme(text string, start int) int {
	for _, scheme := range []string{"bearer ", "basic ", "token ", "apikey ", "api-key ", "key ", "bot ", "oauth "} {
		if end := start + len(scheme); end < len(text) && strings.EqualFold(text[start:end], scheme) {
			return skip(text, end, among(" "))
		}
	}
	return start
}

// flagValues finds, in a shell script, each word that the previous word labels as a credential.
func flagValues(text string) (spans []Span) {
	const space = " \t\r\n"
	for at := 0; at < len(text); {
		wordEnd := skip(text, at, notAmong(space))
		word := strings.TrimLeft(text[at:wordEnd], `"'`)
		at = skip(text, wordEnd, among(space))
		if !isLabel(word) {
			continue
		}
		value := valueAt(text, at)
		if start, ok := valueOfFlag(word, text[value.Start:value.End]); ok {
			spans = append(spans, Span{value.Start + start, value.End})
			at = value.End
		}
	}
	return spans
}

// userFlags take USER:PASSWORD, as curl's do.
var userFlags = []string{"-u", "--user", "--proxy-user"}

// isLabel reports whether a word may say that the next word is a credential.
func isLabel(word string) bool {
	isFlag := strings.HasPrefix(word, "-") && len(word) <= maxName && skip(word, 0, isInName) == len(word)
	return isFlag && IsSecretName(word) || slices.Contains(userFlags, word) || word == "Bearer"
}

// valueOfFlag returns where the credential starts in the word that follows label.
func valueOfFlag(label, word string) (start int, ok bool) {
	switch {
	case !isLabel(label), strings.HasPrefix(word, "-"):
		return 0, false
	case label == "Bearer":
		return 0, len(word) >= minUnlabelled && couldBeSecret(word)
	case slices.Contains(userFlags, label):
		user, password, _ := strings.Cut(word, ":")
		// Other programs take USER:GROUP or a URL there.
		isOther := password == user || strings.Trim(password, "0123456789") == "" || strings.HasPrefix(password, "//")
		return len(user) + 1, !isOther && couldBeSecret(password)
	}
	return 0, isSecretInText(label, word)
}
