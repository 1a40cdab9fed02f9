package gitrepo

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	// commandKey matches the settings whose values are commands that git runs by itself.
	commandKey = regexp.MustCompile(`^(core\.(fsmonitor|sshcommand|pager|editor|askpass|gitproxy)|` +
		`sequence\.editor|pager\..+|interactive\.difffilter|` +
		`diff\.external|diff\..+\.(textconv|command)|filter\..+\.(clean|smudge|process)|` +
		`merge\..+\.driver|hook\..+\.command|` +
		`credential\.(.+\.)?helper|gpg\.(.+\.)?program)$`)
	// substitution matches a shell substitution before a slash, which in a command usually stands for the checkout.
	substitution = regexp.MustCompile("(\\$\\([^)]*\\)|`[^`]*`|\\$\\{?\\w+\\}?)\"?/")
	commandWord  = regexp.MustCompile(`[^\s"'!;&|<>()=]+`)
)

// AutorunPaths lists the files and directories that git runs or takes settings from. They need not exist, and
// may lie in the checkout or be links into it.
func (r *Repo) AutorunPaths() []string {
	paths := slices.Clone(r.config.files)
	var hookDirs []string
	if r.Dir != "" {
		hookDirs = append(hookDirs, filepath.Join(r.Common, "hooks"))
	}
	if dir := r.config.last("core.hookspath"); dir != "" {
		hookDirs = append(hookDirs, joinUnlessAbs(r.Top, expandHome(dir)))
	}
	for _, dir := range hookDirs {
		hooks, _ := os.ReadDir(dir) // git cannot run hooks that cannot be read either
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

// filesNamedBy guesses which files a command refers to; only a shell could tell for sure. It also reads the
// whole command as one path, as git does for some settings.
func (r *Repo) filesNamedBy(command string) (paths []string) {
	words := commandWord.FindAllString(substitution.ReplaceAllString(command, "./"), -1)
	for i, word := range append(words, command) {
		path := joinUnlessAbs(r.Top, expandHome(word))
		info, err := os.Stat(path)
		isArgument := i > 0 && i < len(words) // a program with no slash is found through PATH
		if err == nil && info.IsDir() || !strings.Contains(word, "/") && (err != nil || !isArgument) {
			continue
		}
		paths = append(paths, path)
	}
	return paths
}
