package sshbroker

import (
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
)

var (
	// gitCommand matches what git and git-lfs ask a server to run. Only LFS has a word after the path.
	gitCommand = regexp.MustCompile(
		`^git[- ](upload-pack|upload-archive|receive-pack|lfs-transfer) ('[^']*'|\S+)(?: (download|upload))?$`)
	// pathName matches one name in a path that means the same to every shell and server. Azure DevOps writes a space
	// in a name as "%20".
	pathName = regexp.MustCompile(`^[\pL\w~.]([\pL\w.@+~-]|%20[\pL\w])*$`)
)

// A gitCall is a command of git's.
type gitCall struct {
	// command is written afresh from its parts, so that the server runs just what was checked.
	command, repository string
	writes              bool
}

func parseGit(command string) (_ gitCall, isGit bool) {
	parts := gitCommand.FindStringSubmatch(command)
	if parts == nil {
		return gitCall{}, false
	}
	service, path, operation := parts[1], strings.Trim(parts[2], "'"), parts[3]
	if !isPlainPath(path) || (service == "lfs-transfer") != (operation != "") {
		return gitCall{}, false
	}
	return gitCall{
		command:    strings.TrimSpace("git-" + service + " '" + path + "' " + operation),
		repository: repositoryOf(path),
		writes:     service == "receive-pack" || operation == "upload",
	}, true
}

func isPlainPath(path string) bool {
	names := strings.Split(strings.TrimSuffix(strings.TrimPrefix(path, "/"), "/"), "/")
	return !slices.ContainsFunc(names, func(name string) bool {
		return !pathName.MatchString(name) || strings.Trim(strings.TrimSuffix(name, ".git"), ".") == "" && name != ".git"
	})
}

// repositoryOf returns the form in which paths are compared.
func repositoryOf(path string) string {
	return strings.Trim(strings.TrimSuffix(strings.Trim(path, "/"), ".git"), "/")
}

// allows reports whether the login may be used for a call.
func (l Login) allows(call gitCall) bool {
	isNamed := func(pattern string) bool {
		if dir, isTree := strings.CutSuffix(repositoryOf(pattern), "*"); isTree {
			return strings.HasPrefix(call.repository, dir)
		}
		return call.repository == repositoryOf(pattern)
	}
	if call.writes && l.FetchOnly {
		return false
	}
	return len(l.Repositories) == 0 || slices.ContainsFunc(l.Repositories, isNamed)
}

// choose returns the first broker that allows a session to start with a request, and the command to run if it is
// "exec".
func choose(brokers []egress.Broker, request, command string) (egress.Broker, string, error) {
	call, isGit := parseGit(command)
	isGit = isGit && request == "exec"
	for _, b := range brokers {
		switch l := loginOf(b); {
		case l.Shell:
			return b, command, nil
		case isGit && l.allows(call):
			return b, call.command, nil
		}
	}
	switch {
	case !isGit:
		return egress.Broker{}, "", egress.Refuse("only git's commands may be run")
	case call.writes:
		return egress.Broker{}, "", egress.Refuse("no broker may push to %.200q", call.repository)
	}
	return egress.Broker{}, "", egress.Refuse("no broker may fetch from %.200q", call.repository)
}
