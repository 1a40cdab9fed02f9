package workspace

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// This file tells settings that hold a credential from those that hold none, where a file's name is not enough.

var (
	// envTemplate and toolSettings match a whole name in lower case. Other spellings stay on the list of credentials.
	envTemplate  = regexp.MustCompile(`^\.env(\.[a-z0-9_-]+)*[._-](example|sample|template|tmpl|dist|defaults)$`)
	toolSettings = regexp.MustCompile(`^(\.npmrc|\.yarnrc|\.yarnrc\.yml|pip\.conf|pip\.ini|\.condarc|nuget\.config)$`)

	// secretSetting captures the value of a setting whose name suggests a secret, in a comment too.
	secretSetting = regexp.MustCompile(`(?i)(?:(?:token|secret|pass|pw|key|_auth|authident|credential)\w*` +
		`(?:"\s+value\s*=|"?[ \t]*[=:]|"?[ \t]+")|_auth\w*[ \t])` +
		`[ \t]*(?:\r?\n[ \t]+)?["']?([^\r\n"']*)`)
	// urlSecret captures a URL's password, a user who stands alone as a token does, or a token in conda's manner.
	urlSecret = regexp.MustCompile(`://[^\s/:@]*:([^\s@]*[^\s@/])@|://([^\s/:@]+)@|/t/([^\s/]+)`)
	variable  = regexp.MustCompile(`^(\$\{\w+(:?-|\?)?\}|\$[A-Z_]+|%\w+%|true|false|)$`)
	// longWord matches what could be a generated token.
	longWord = regexp.MustCompile(`[\w-]{12,}`)
)

// isJudgedByContents reports whether a file with this path is left out only if it holds a credential.
func isJudgedByContents(name string) bool {
	name = strings.ToLower(path.Base(name))
	return envTemplate.MatchString(name) || toolSettings.MatchString(name)
}

// holdsCredential reports whether the text of a file for which isJudgedByContents holds has a credential. In a tool's
// settings, any value where a secret belongs is one. A template may have a placeholder there, such as "changeme".
func holdsCredential(name, text string) bool {
	isTemplate := envTemplate.MatchString(strings.ToLower(path.Base(name)))
	if strings.Contains(strings.ToLower(text), "<apikeys") {
		return true
	}
	text = strings.ReplaceAll(text, "<add key=", "<add ") // in NuGet's file, that word only introduces a name
	for _, pattern := range []*regexp.Regexp{secretSetting, urlSecret} {
		for _, groups := range pattern.FindAllStringSubmatch(text, -1) {
			value := strings.TrimSpace(strings.Join(groups[1:], ""))
			if !variable.MatchString(value) && (!isTemplate || looksGenerated(value, 3)) {
				return true
			}
		}
	}
	return slices.ContainsFunc(longWord.FindAllString(text, -1), func(word string) bool { return looksGenerated(word, 4) })
}

// looksGenerated reports whether value changes at least that often between digits, small letters
// and capitals, as words that people type do not.
func looksGenerated(value string, least int) bool {
	changes := 0
	var last rune
	for _, r := range value {
		startsOrEndsNumber := unicode.IsDigit(last) && unicode.IsLetter(r) || unicode.IsLetter(last) && unicode.IsDigit(r)
		if startsOrEndsNumber || unicode.IsLower(last) && unicode.IsUpper(r) {
			changes++
		}
		last = r
	}
	return changes >= least
}
