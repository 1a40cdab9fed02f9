package workspace

import (
	"path"
	"strings"
)

const (
	maxPath  = 4000
	maxDepth = 64
)

// isTooLong reports whether a path passes maxPath or maxDepth. Those limits also bound the time of matching patterns.
func isTooLong(name string) bool {
	return len(name) > maxPath || strings.Count(name, "/")+strings.Count(name, `\`) >= maxDepth
}

// rules check a guest's paths against what held at the time of the capture.
type rules struct {
	filter
	autorun autorun
	// These sets hold folded paths. leftOut has all that was left out, and aboveLeftOut the directories above
	// those paths. withheld has what was left out for any reason but being ignored.
	leftOut, aboveLeftOut, withheld map[string]bool
}

func newRules(r record) rules {
	made := rules{newFilter(r), newAutorun(r), map[string]bool{}, map[string]bool{}, map[string]bool{}}
	for _, left := range r.LeftOut {
		folded := foldPath(left.Path)
		if folded == "" {
			continue
		}
		made.leftOut[folded] = true
		made.withheld[folded] = made.withheld[folded] || left.Reason != Ignored
		addParents(made.aboveLeftOut, folded)
	}
	return made
}

// refusal returns why a path that the workspace lacks may not be added, or nil. The path's directory has been
// checked already.
func (r rules) refusal(name string, isDir bool) error {
	base, folded := path.Base(name), foldPath(name)
	switch {
	case isTooLong(name):
		return errLongPath
	case mayBeGitDir(base):
		return errGitName
	case mayLeaveDir(base):
		return errEscapingName
	case r.leftOut[folded], !isDir && r.aboveLeftOut[folded], r.withholds(name, isDir):
		return errLeftOut
	}
	return nil
}

// mayGetCredential reports whether a path is that of a tool's settings, which would be left out once they hold a login.
func (r rules) mayGetCredential(name string) bool {
	return toolSettings.MatchString(strings.ToLower(path.Base(name))) && !r.keep.Covers(name, false)
}

// withholds reports whether a path is one that no guest is shown.
func (r rules) withholds(name string, isDir bool) bool {
	if within(r.withheld, path.Clean(foldPath(name))) {
		return true
	}
	why := r.reason(name, isDir)
	// An .envrc that the host lacks replaces no credentials, so approval is enough for it.
	return why != "" && (why != Credential || isDir || !strings.HasSuffix("/"+name, "/.envrc"))
}
