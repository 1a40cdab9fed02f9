package devcontainer

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// reference matches ${KIND}, ${KIND:NAME} and ${KIND:NAME:DEFAULT}.
var reference = regexp.MustCompile(`\$\{(\w+)(?::([^:}]*)(?::([^}]*))?)?\}`)

// substitute replaces the references that the format defines, but for those to the container's variables. A variable of
// the host counts as not set.
func (r *reader) substitute(text string) string {
	return reference.ReplaceAllStringFunc(text, func(whole string) string {
		parts := reference.FindStringSubmatch(whole)
		switch parts[1] {
		case "localEnv", "env":
			r.leaveOut("the host's variable %.80q is left out: use --env or --secret", parts[2])
			return parts[3]
		case "containerWorkspaceFolder", "localWorkspaceFolder":
			return r.counted(r.Folder, r.Dir)
		case "containerWorkspaceFolderBasename":
			return path.Base(r.counted(r.Folder, r.Dir))
		case "localWorkspaceFolderBasename":
			return filepath.Base(r.top)
		case "devcontainerId":
			return fmt.Sprintf("%x", sha256.Sum256([]byte(r.dir)))[:16]
		}
		return whole
	})
}

// counted joins the parts of a path that is to replace a reference. Past maxSubstituted it gives nothing.
func (r *reader) counted(dir, below string) string {
	if !r.hasRoomFor(len(dir) + len(below)) {
		return ""
	}
	return path.Join(dir, below)
}

// hasRoomFor counts size bytes against maxSubstituted.
func (r *reader) hasRoomFor(size int) bool {
	r.substituted += size
	return r.substituted <= maxSubstituted
}

var variableName = regexp.MustCompile(`^[\w.-]+$`)

// readEnv sets Env and DerivedEnv. A value in remoteEnv may refer to the image's variables, and to containerEnv.
func (r *reader) readEnv(w written) error {
	for _, variables := range []map[string]*string{w.ContainerEnv, w.RemoteEnv} {
		before := maps.Clone(r.Env)
		for _, name := range slices.Sorted(maps.Keys(variables)) {
			if !variableName.MatchString(name) {
				return fmt.Errorf("%.80q is not a variable's name", name)
			}
			delete(r.Env, name)
			delete(r.DerivedEnv, name)
			if variables[name] == nil {
				continue
			}
			value := r.substitute(*variables[name])
			switch {
			case !strings.Contains(value, "${containerEnv:"):
				r.Env[name] = value
			case strings.ContainsAny(value, "\r\n"):
				return fmt.Errorf("the variable %s has both a line break and a containerEnv", name)
			default:
				r.DerivedEnv[name] = r.forDockerfile(value, before)
			}
		}
	}
	return nil
}

// forDockerfile returns a value as a Dockerfile's word. A reference to one of known is replaced, and any other
// containerEnv becomes a reference to the image's variable.
func (r *reader) forDockerfile(value string, known map[string]string) string {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, `$`, `\$`, "\n", " ", "\r", " ").Replace
	var word strings.Builder
	last := 0
	for _, at := range reference.FindAllStringIndex(value, -1) {
		parts := reference.FindStringSubmatch(value[at[0]:at[1]])
		if parts[1] != "containerEnv" || !variableName.MatchString(parts[2]) {
			continue
		}
		word.WriteString(escape(value[last:at[0]]))
		last = at[1]
		if text, isKnown := known[parts[2]]; !isKnown {
			fmt.Fprintf(&word, "${%s:-%s}", parts[2], escape(parts[3]))
		} else if r.hasRoomFor(len(text)) {
			word.WriteString(escape(text))
		}
	}
	return `"` + word.String() + escape(value[last:]) + `"`
}
