package gitrepo

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxIncludes    = 10
	maxConfigFiles = 1000
)

// A config is the merged configuration of the system, the user and the repository.
type config struct {
	// values holds the last value of each key.
	values map[string]string
	// own lists the settings of the repository's main file, in order.
	own []setting
	// files lists every file that was read or named by an include, whether or not it exists.
	files []string
	// usersExcludes is core.excludesFile as it was before the repository's files were read.
	usersExcludes string
}

func (c config) last(key string) string { return c.values[key] }

func (c config) isTrue(key string) bool {
	return slices.Contains([]string{"true", "yes", "on", "1"}, strings.ToLower(c.last(key)))
}

// home returns the user's home directory, or "" if there is none.
func home() string {
	dir, _ := os.UserHomeDir() // without a home, the user has no configuration
	return cmp.Or(os.Getenv("HOME"), dir)
}

func expandHome(path string) string {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		return home() + "/" + rest
	}
	return path
}

// userFile returns the path of a file in the user's XDG directory for git, or "" if there is no such directory.
func userFile(name string) string {
	if dir := os.Getenv("XDG_CONFIG_HOME"); dir != "" {
		return filepath.Join(dir, "git", name)
	}
	if home() == "" {
		return ""
	}
	return filepath.Join(home(), ".config", "git", name)
}

// loadConfig reads the configuration files in git's order, so that later settings override earlier ones.
func (r *Repo) loadConfig() error {
	var files []string
	if os.Getenv("GIT_CONFIG_NOSYSTEM") == "" {
		files = append(files, cmp.Or(os.Getenv("GIT_CONFIG_SYSTEM"), "/etc/gitconfig"))
	}
	if global := os.Getenv("GIT_CONFIG_GLOBAL"); global != "" {
		files = append(files, global)
	} else if home() != "" {
		files = append(files, userFile("config"), filepath.Join(home(), ".gitconfig"))
	}
	r.config.values = map[string]string{}
	if err := r.includeAll(files...); err != nil {
		return err
	}
	r.config.usersExcludes = r.config.last(excludesKey)
	if r.Dir == "" {
		return nil
	}
	return r.includeAll(filepath.Join(r.Common, "config"), filepath.Join(r.Dir, "config.worktree"))
}

func (r *Repo) includeAll(files ...string) error {
	for _, file := range files {
		if err := r.include(file, 0); err != nil {
			return err
		}
	}
	return nil
}

// include adds the settings of one file to r.config, and follows the file's own includes.
func (r *Repo) include(file string, depth int) error {
	if depth > maxIncludes {
		return fmt.Errorf("%w: git's configuration includes files more than %d deep, at %s",
			provider.ErrLimit, maxIncludes, file)
	}
	r.config.files = append(r.config.files, file)
	if len(r.config.files) > maxConfigFiles {
		return fmt.Errorf("%w: git's configuration includes more than %d files, at %s",
			provider.ErrLimit, maxConfigFiles, file)
	}
	text, err := readFile(file)
	if err != nil && !errors.Is(err, fs.ErrPermission) { // git passes over such a file too
		return err
	}
	settings := parseConfig(text)
	if r.Dir != "" && file == filepath.Join(r.Common, "config") {
		r.config.own = settings
	}
	for _, s := range settings {
		r.config.values[s.key] = s.value
		section, isPath := strings.CutSuffix(s.key, ".path")
		condition, isConditional := strings.CutPrefix(section, "includeif.")
		if !isPath || section != "include" && !isConditional {
			continue
		}
		other := joinUnlessAbs(filepath.Dir(file), expandHome(s.value))
		if isConditional && !r.meets(condition, filepath.Dir(file)) {
			r.config.files = append(r.config.files, other)
		} else if err := r.include(other, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// meets reports whether an includeIf condition holds, in a file that lies in dir. Only gitdir, gitdir/i and
// onbranch are known; any other condition is false.
func (r *Repo) meets(condition, dir string) bool {
	kind, pattern, _ := strings.Cut(condition, ":")
	if strings.HasSuffix(pattern, "/") {
		pattern += "**"
	}
	subject := filepath.ToSlash(r.Dir)
	switch {
	case r.Dir == "":
		return false
	case kind == "onbranch":
		head, _ := readFile(filepath.Join(r.Dir, "HEAD")) // At has checked that HEAD is readable
		subject = strings.TrimPrefix(strings.TrimSpace(head), "ref: refs/heads/")
	case kind != "gitdir" && kind != "gitdir/i":
		return false
	case strings.HasPrefix(pattern, "./"):
		pattern = filepath.ToSlash(resolved(dir)) + pattern[1:]
	case strings.HasPrefix(pattern, "~/"):
		pattern = filepath.ToSlash(resolved(home())) + pattern[1:]
	case !filepath.IsAbs(pattern):
		pattern = "**/" + pattern
	}
	patterns := ignore.Parse("/"+strings.TrimPrefix(pattern, "/"), kind == "gitdir/i")
	matched, _ := patterns.Match(strings.TrimPrefix(subject, "/"), true)
	return matched
}
