package gitrepo

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	// commandKey matches the settings whose commands git runs unasked.
	commandKey = regexp.MustCompile(`^(core\.(fsmonitor|sshcommand|pager|editor|askpass|gitproxy)|sequence\.editor|pager\..+|interactive\.difffilter|` +
		`diff\.external|diff\..+\.(textconv|command)|filter\..+\.(clean|smudge|process)|merge\..+\.driver|hook\..+\.command|` +
		`credential\.(.+\.)?helper|gpg\.(.+\.)?program)$`)
	// In a command, what the shell substitutes before a slash mostly is the checkout.
	substitution = regexp.MustCompile("(\\$\\([^)]*\\)|`[^`]*`|\\$\\{?\\w+\\}?)\"?/")
	commandWord  = regexp.MustCompile(`[^\s"'!;&|<>()=]+`)
)

// Obeyed lists the files and directories that git runs or takes settings from.
// They need not exist, and may lie in the checkout or be links into it.
func (r *Repo) Obeyed() []string {
	paths := slices.Clone(r.config.files)
	var hookDirs []string
	if r.Dir != "" {
		hookDirs = append(hookDirs, filepath.Join(r.Common, "hooks"))
	}
	if dir := r.config.last("core.hookspath"); dir != "" {
		hookDirs = append(hookDirs, from(r.Top, expandHome(dir)))
	}
	for _, dir := range hookDirs {
		hooks, _ := os.ReadDir(dir) // nor can git run what cannot be read
		for _, hook := range hooks {
			paths = append(paths, filepath.Join(dir, hook.Name()))
		}
	}
	for key, command := range r.config.values {
		if commandKey.MatchString(key) {
			paths = append(paths, r.filesNamedBy(command)...)
		}
	}
	return append(paths, hookDirs...)
}

// filesNamedBy guesses, since only a shell could tell. It also reads a command as
// one path, as git does for some.
func (r *Repo) filesNamedBy(command string) (paths []string) {
	words := commandWord.FindAllString(substitution.ReplaceAllString(command, "./"), -1)
	for i, word := range append(words, command) {
		path := from(r.Top, expandHome(word))
		info, err := os.Stat(path)
		isArgument := i > 0 && i < len(words) // a program with no slash is found through PATH
		if err == nil && info.IsDir() || !strings.Contains(word, "/") && (err != nil || !isArgument) {
			continue
		}
		paths = append(paths, path)
	}
	return paths
}
