package gitrepo

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var (
	secretKey = regexp.MustCompile(`\.(extraheader|\w*password|smtppass|\w*token|\w*secret)$`)
	// Over HTTP a token often stands in the place of the user's name.
	secretText = regexp.MustCompile(`(?i)https?://[^/\s]+@|://[^/\s:]*:[^/\s]+@|(password|token)=`)

	remoteKey   = regexp.MustCompile(`^(remote|branch)\.(.+)\.(url|fetch|promisor|partialclonefilter|remote|merge)$`)
	urlParts    = regexp.MustCompile(`(?s)^(\w[\w+.-]*://)(.*@)?([^?#]*)`)
	scpAddress  = regexp.MustCompile(`^[\w.-]+@[\w.-]+:[\w./~-]+$`)
	plainValue  = regexp.MustCompile(`^[^\x00-\x1f"\\]*$`)
	nonURLValue = regexp.MustCompile(`^[^@?\s]*$`)
)

func (s setting) isCredential() bool {
	return secretKey.MatchString(s.key) || secretText.MatchString(s.key) || secretText.MatchString(s.value)
}

// HoldsCredential reports whether text is in git's configuration format and seems to hold a credential. A bare
// word before the first section marks text as something else, such as a program's source.
func HoldsCredential(text string) bool {
	settings := parseConfig(text)
	return slices.ContainsFunc(settings, setting.isCredential) &&
		(!strings.HasPrefix(settings[0].key, ".") || settings[0].value != "true")
}

// HasCredential is [HoldsCredential] for the repository's own configuration.
func (r *Repo) HasCredential() bool { return slices.ContainsFunc(r.config.own, setting.isCredential) }

// remotes returns configuration text for the remotes and for what each branch follows. It rewrites only
// settings that are known to be harmless, so that a credential in an unforeseen form is dropped too.
func (r *Repo) remotes() string {
	var text strings.Builder
	for _, s := range r.config.own {
		key := remoteKey.FindStringSubmatch(s.key)
		if key == nil || !plainValue.MatchString(key[2]+s.value) || !nonURLValue.MatchString(key[2]) {
			continue
		}
		if url := urlParts.FindStringSubmatch(s.value); url != nil {
			s.value = url[1] + url[3]
		} else if !scpAddress.MatchString(s.value) && !nonURLValue.MatchString(s.value) {
			continue
		}
		fmt.Fprintf(&text, "[%s \"%s\"]\n\t%s = \"%s\"\n", key[1], key[2], key[3], s.value)
	}
	return text.String()
}
