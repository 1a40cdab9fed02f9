package workspace

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/text/decode"
)

// sniffSize is how much of a file's start decides whether it is a key.
const sniffSize = 64 << 10

var (
	pemKey = regexp.MustCompile(`(?m)^[ \t]*-{4,5} ?BEGIN [A-Z0-9 ]*PRIVATE KEY`)
	// pemStart matches how a key's own file starts. A program or a manual that only quotes a key is not left out.
	pemStart = regexp.MustCompile(
		`^(\s*#.*\n)*\s*(-{4,5} ?BEGIN |Bag Attributes|Key Attributes|Certificate:|Private-Key:)`)
	jsonKey      = regexp.MustCompile(`"private_?[kK]ey"\s*:\s*"-----BEGIN `)
	bareKeyStart = regexp.MustCompile(`^(\s*#.*\n)*\s*(AGE-SECRET-KEY-1|PuTTY-User-Key-File-)`)
	kubeLogin    = regexp.MustCompile(`(?m)^\s+(client-key-data|token|password): +\S`)
	kubeStart    = regexp.MustCompile(`^(\s*(#.*|---)\n)*\s*(apiVersion|kind|clusters):`)
)

// sniff returns why a file is left out for how its contents start, or "" if the file may be copied.
func sniff(name string, start []byte) Reason {
	name = strings.ToLower(path.Base(name))
	text := decode.Text(start)
	if len(text) > 1 && (text[0] == 0 || text[1] == 0) { // a key must not slip through as UTF-16 without a mark
		text = strings.ReplaceAll(text, "\x00", "")
	}
	isGitConfig := slices.Contains([]string{".gitmodules", ".lfsconfig"}, name) || strings.Contains(name, "gitconfig") ||
		name == "config" && strings.Contains(text, "[core]")
	switch {
	case strings.Contains(text, "PRIVATE KEY") && holdsPEMKey(name, text), bareKeyStart.MatchString(text):
		return PrivateKey
	case isGitConfig && gitrepo.HoldsCredential(text), isKubeconfig(text):
		return Credential
	case isJudgedByContents(name) && (len(start) == sniffSize || holdsCredential(name, text)):
		return Credential
	}
	return ""
}

// holdsPEMKey reports whether text is a PEM file, or a JSON file, with a private key.
func holdsPEMKey(name, text string) bool {
	if strings.HasPrefix(strings.TrimSpace(text), "{") {
		return jsonKey.MatchString(text)
	}
	return (path.Ext(name) == ".pem" || pemStart.MatchString(text)) && pemKey.MatchString(text)
}

// isKubeconfig reports whether text is a kubeconfig with a login.
func isKubeconfig(text string) bool {
	return strings.Contains(text, "\nusers:") && kubeStart.MatchString(text) && kubeLogin.MatchString(text)
}
