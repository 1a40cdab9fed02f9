package workspace

import (
	"path"
	"strings"

	"github.com/sandbox/sandbox/internal/git/alias"
)

const (
	maxPath  = 4000
	maxDepth = 64
)

// isTooLong also bounds the time that matching a path against patterns takes.
func isTooLong(name string) bool {
	return len(name) > maxPath || strings.Count(name, "/")+strings.Count(name, `\`) >= maxDepth
}

// rules judge a guest's paths by what held at the time of the capture.
type rules struct {
	filter
	autorun autorun
	// These hold folded paths: all that was left out, the directories above that,
	// and what was left out for more than being ignored.
	leftOut, aboveLeftOut, withheld map[string]bool
}

func newRules(r record) rules {
	made := rules{newFilter(r), newAutorun(r), map[string]bool{}, map[string]bool{}, map[string]bool{}}
	for _, left := range r.LeftOut {
		folded := alias.Path(left.Path)
		if folded == "" {
			continue
		}
		made.leftOut[folded] = true
		made.withheld[folded] = made.withheld[folded] || left.Reason != Ignored
		addParents(made.aboveLeftOut, folded)
	}
	return made
}

// refusal judges a path that the workspace does not have. Its directory has passed.
func (r rules) refusal(name string, isDir bool) error {
	base, folded := path.Base(name), alias.Path(name)
	switch {
	case isTooLong(name):
		return errLongPath
	case alias.IsGit(base):
		return errGitName
	case alias.Strays(base):
		return errStrayName
	case r.leftOut[folded], !isDir && r.aboveLeftOut[folded], r.withholds(name, isDir):
		return errLeftOut
	}
	return nil
}

// withholds reports whether a path is one that no guest is shown.
func (r rules) withholds(name string, isDir bool) bool {
	if within(r.withheld, path.Clean(alias.Path(name))) {
		return true
	}
	why := r.reason(name, isDir)
	// Where the host has none, this one takes nothing's place, and approval is enough.
	return why != "" && (why != Credential || isDir || !strings.HasSuffix("/"+name, "/.envrc"))
}
