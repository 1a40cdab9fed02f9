package e2b

import (
	"slices"
	"strings"
)

// E2B's SDKs run each command in a login shell, and most profiles set PATH afresh. So the shell is told to put back the
// PATH that it was started with, ahead of the system's directories but behind any that the user's profile has put
// first.
const restorePath = `while IFS= read -rd '' _p; do [[ $_p != PATH=* ]] || break; done </proc/$$/environ; ` +
	`_p=${_p#PATH=}; [[ :$PATH: = *:"$_p":* ]] || ` +
	`{ PATH=:$PATH; PATH=${PATH/:\/usr\//:"$_p":/usr/}; PATH=${PATH#:}; }; unset _p; `

var (
	loginCommand  = []string{"/bin/bash", "-l", "-c"}
	loginTerminal = []string{"/bin/bash", "-i", "-l"}
)

// keepingPath returns the arguments with which a client's login shell keeps its PATH. It may add to env.
func keepingPath(args []string, env map[string]string) []string {
	if _, isSet := env["PROMPT_COMMAND"]; !isSet && slices.Equal(args, loginTerminal) {
		env["PROMPT_COMMAND"] = `[[ $_hasPath ]] || { _hasPath=1; ` + restorePath + `}`
	}
	if len(args) != len(loginCommand)+1 || !slices.Equal(args[:len(loginCommand)], loginCommand) {
		return args
	}
	return append(slices.Clip(loginCommand), restorePath+args[len(loginCommand)])
}

// asAsked undoes keepingPath, for a list of commands.
func asAsked(args []string) []string {
	args = slices.Clone(args)
	args[len(args)-1] = strings.TrimPrefix(args[len(args)-1], restorePath)
	return args
}
