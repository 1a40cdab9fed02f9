package redact

import (
	"slices"
	"strings"
)

var (
	// secretEndings end a word that names a secret, as in TOKEN, PGPASSWORD and NPMTOKEN.
	secretEndings = []string{
		"token", "secret", "secrets", "password", "passwd", "passphrase", "passcode", "credential", "credentials",
		"apikey", "accesskey", "secretkey", "privatekey", "sshpass", "authorization", "cookie", "webhook",
	}
	// secretWords name a secret only as whole words: KEY does, and MONKEY does not.
	secretWords = []string{"key", "keys", "pass", "pwd", "pw", "auth", "creds", "pat", "jwt", "bearer", "dsn", "sig"}
	// describingWords come last in the name of something about a secret, such as TOKEN_FILE.
	describingWords = []string{
		"file", "path", "dir", "sock", "socket", "host", "port", "domain", "url", "uri", "endpoint", "name", "user",
		"username", "type", "method", "mode", "provider", "helper", "stdin", "enabled", "limit", "length", "ttl",
	}
)

// IsSecretName reports whether the name of a variable, flag, header or field says that its value is secret.
func IsSecretName(name string) bool {
	words := wordsOf(name)
	if len(words) == 0 || name == "PWD" {
		return false
	}
	last := words[len(words)-1]
	if last == "url" && slices.Contains(words, "webhook") { // whoever knows a webhook's URL can post to it
		return true
	}
	if slices.Contains(describingWords, last) || slices.Contains(words, "public") {
		return false
	}
	return slices.ContainsFunc(words, func(word string) bool {
		endsWith := func(ending string) bool { return strings.HasSuffix(word, ending) }
		return slices.Contains(secretWords, word) || slices.ContainsFunc(secretEndings, endsWith)
	})
}

// wordsOf splits API_TOKEN_2, api-token and apiToken alike, into words in lower case without digits.
func wordsOf(name string) (words []string) {
	start := 0
	endWordAt := func(end int) {
		if start < end {
			words = append(words, strings.ToLower(name[start:end]))
		}
	}
	for i := range len(name) {
		switch {
		case !isLetter(name[i]):
			endWordAt(i)
			start = i + 1
		case i > 0 && isLower(name[i-1]) && !isLower(name[i]):
			endWordAt(i)
			start = i
		}
	}
	endWordAt(len(name))
	return words
}

func isLower(c byte) bool        { return 'a' <= c && c <= 'z' }
func isLetter(c byte) bool       { return isLower(c) || 'A' <= c && c <= 'Z' }
func isAlphanumeric(c byte) bool { return isLetter(c) || '0' <= c && c <= '9' }
