package tools

import (
	"errors"
	"io/fs"
	"regexp"
	"strings"

	"github.com/sandbox/sandbox"
)

// adviceFor returns a line that tells the model what to do about err, or "" if there is no advice.
func adviceFor(err error) string {
	for _, known := range advice {
		if errors.Is(err, known.cause) {
			return "\n" + known.text
		}
	}
	return ""
}

const askForRestart = "Nothing more can be done in this sandbox. Ask the user to restart the server"

// advice tells the model what to do about an error. The first entry that matches is used.
var advice = []struct {
	cause error
	text  string
}{
	{sandbox.ErrRefused, "The user's policy does not allow this. Do without it, or ask the user."},
	{sandbox.ErrOutOfMemory, askForRestart + ", with more memory."},
	{sandbox.ErrDead, askForRestart + "."},
	{sandbox.ErrClosed, askForRestart + "."},
	{sandbox.ErrNotRecorded, askForRestart + "."},
	{sandbox.ErrNoSpace, "Remove files that are not needed, and try again."},
	{sandbox.ErrSecret, "Remove the secret from those files, and try again."},
	{sandbox.ErrCommandNotFound, "The sandbox's image does not have that program. " +
		"Install it if you can, or use another."},
	{fs.ErrNotExist, "Use list_files to see what is there."},
	{fs.ErrPermission, "The sandbox's user may not do that. Use a place that it owns, such as /tmp."},
}

// libraryPrefix matches the prefix of the library's sentinel errors, at the start of any clause of a message.
var libraryPrefix = regexp.MustCompile(`(?m)(^|[:;,] )(?:sandbox: |interpreter: )+`)

// withSubject rewords the sentinels whose only subject is their prefix.
var withSubject = strings.NewReplacer(
	"sandbox: died", "the sandbox died",
	"sandbox: closed", "the sandbox is closed",
)

// messageOf returns the text of err for the model, to which the name of a Go package means nothing.
func messageOf(err error) string {
	return libraryPrefix.ReplaceAllString(withSubject.Replace(err.Error()), "$1")
}

// quotedOrPath matches a quoted text, as a path in the guest usually is, or a path that is not quoted, as the host's
// are.
var quotedOrPath = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\B/[^\s:;,)]+`)

// withoutHostPaths leaves in a message only the paths that are quoted, or that the model has named in its arguments.
func withoutHostPaths(message, arguments string) string {
	return quotedOrPath.ReplaceAllStringFunc(message, func(match string) string {
		if strings.HasPrefix(match, `"`) || strings.Contains(arguments, match) {
			return match
		}
		return "(a path)"
	})
}
