package gitrepo

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxIncludes    = 10
	maxConfigFiles = 1000
)

type config struct {
	values map[string]string
	// own are the settings of the repository's main file, in order.
	own []setting
	// files are all that were read or named, whether or not they exist.
	files []string
	// usersExcludes is core.excludesFile before the repository has had its say.
	usersExcludes string
}

func (c config) last(key string) string { return c.values[key] }

func (c config) isTrue(key string) bool {
	return slices.Contains([]string{"true", "yes", "on", "1"}, strings.ToLower(c.last(key)))
}

func home() string {
	dir, _ := os.UserHomeDir() // then there are no files of the user's
	return cmp.Or(os.Getenv("HOME"), dir)
}

func expandHome(path string) string {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		return home() + "/" + rest
	}
	return path
}

func userFile(name string) string {
	if dir := os.Getenv("XDG_CONFIG_HOME"); dir != "" {
		return filepath.Join(dir, "git", name)
	}
	if home() == "" {
		return ""
	}
	return filepath.Join(home(), ".config", "git", name)
}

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
	if r.config.usersExcludes = r.config.last(excludesKey); r.Dir == "" {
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

func (r *Repo) include(file string, depth int) error {
	if depth > maxIncludes {
		return fmt.Errorf("%w: git's configuration includes files more than %d deep, at %s", provider.ErrLimit, maxIncludes, file)
	}
	if r.config.files = append(r.config.files, file); len(r.config.files) > maxConfigFiles {
		return fmt.Errorf("%w: git's configuration includes more than %d files, at %s", provider.ErrLimit, maxConfigFiles, file)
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
		other := from(filepath.Dir(file), expandHome(s.value))
		if isConditional && !r.meets(condition, filepath.Dir(file)) {
			r.config.files = append(r.config.files, other)
		} else if err := r.include(other, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// meets knows the conditions on the directory and on the branch.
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
		head, _ := readFile(filepath.Join(r.Dir, "HEAD")) // At has read it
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
	matched, _ := ignore.Parse("/"+strings.TrimPrefix(pattern, "/"), kind == "gitdir/i").Match(strings.TrimPrefix(subject, "/"), true)
	return matched
}

type setting struct{ key, value string }

var (
	sectionHead = regexp.MustCompile(`^\[([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\]`)
	settingName = regexp.MustCompile(`^([A-Za-z][\w-]*)[ \t]*(=?)`)
	escaped     = regexp.MustCompile(`\\(.)`)
)

func parseConfig(text string) (settings []setting) {
	var section string
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")
	for text != "" {
		text = strings.TrimLeft(text, " \t\n")
		if head := sectionHead.FindStringSubmatch(text); head != nil {
			if section, text = strings.ToLower(head[1]), text[len(head[0]):]; head[2] != "" {
				section += "." + escaped.ReplaceAllString(head[2], "$1")
			}
		} else if name := settingName.FindStringSubmatch(text); name != nil {
			s := setting{section + "." + strings.ToLower(name[1]), "true"}
			if text = text[len(name[0]):]; name[2] != "" {
				s.value, text = parseValue(text)
			}
			settings = append(settings, s)
		} else {
			_, text, _ = strings.Cut(text, "\n")
		}
	}
	return settings
}

var escapes = map[byte]string{'n': "\n", 't': "\t", 'b': "\b", '"': `"`, '\\': `\`}

// parseValue stops at a comment or at the end of the line.
func parseValue(text string) (_, rest string) {
	var value []byte
	quoted, kept := false, 0
	for text = strings.TrimLeft(text, " \t"); text != "" && text[0] != '\n'; text = text[1:] {
		switch c := text[0]; {
		case !quoted && (c == '#' || c == ';'):
			return string(value[:kept]), text
		case !quoted && (c == ' ' || c == '\t'):
			value = append(value, c)
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\' && len(text) > 1:
			text = text[1:]
			value = append(value, escapes[text[0]]...)
		default:
			value = append(value, c)
		}
		kept = len(value)
	}
	return string(value[:kept]), text
}
