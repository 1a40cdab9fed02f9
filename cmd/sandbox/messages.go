package main

import (
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// The library's errors are written for Go programmers: they start with a package's name, and they name the
// fields of structs. This file rewrites them for someone who knows only the command.

// flagFor gives the flag, variable or key of a file for each field that the library's messages name. A field
// is listed without its type if its name cannot be taken for an ordinary word.
var flagFor = map[string]string{
	"Options.AgentImage":  "the cluster's agentImage",
	"Options.GPUResource": "the cluster's gpuResource",
	"Options.Repository":  "the cluster's repository",
	"Options.Storage":     "the cluster's storage",
	"Options.Canary":      "the cluster's canary",
	"Options.Overcommit":  "the cluster's overcommit",
	"Spec.Image":          "--image",
	"Spec.Name":           "--name",
	"Spec.Outlive":        "--outlive",
	"Spec.From":           "--from",
	"Spec.Isolation":      "--isolation",
	"Spec.Provider":       "--provider",
	"Spec.Persistence":    "--persist",
	"Bind.Sockets":        "the suffix :sockets",
	"FilesOnly":           "--files-only",
	"AllowNewPrivileges":  "--allow-new-privileges",
	"MaxTokens":           "--max-tokens",
	"Config.Budget":       "the key budget in the file of `sandbox serve`",
	"MaxCache":            "SANDBOX_MAX_CACHE",
	"MemoryDir":           "SANDBOX_MEMORY_DIR",
	"RemoteStore":         "SANDBOX_REMOTE",
	"ShareNames":          "SANDBOX_SHARE_NAMES",
	"Snapshots.Key":       "SANDBOX_KEY_FILE",
}

// descriptionOf has plain words for each field that the command cannot set. Its keys are as in flagFor.
var descriptionOf = map[string]string{
	"Options.Kubeconfig": "KUBECONFIG",
	"Config.Build":       "the Go library's option to build",
	"Spec.Reset":         "a setting that is given as empty",
	"Cmd.Args":           "the command line",
	"Cmd.Label":          "the command's label",
	"MaxCapture":         "the limit on captured output",
	"MaxCopyOut":         "the limit on a copy's size",
	"MaxUnsaved":         "the limit on unsaved files",
	"DefaultImage":       "the default image",
	"Config.Providers":   "the list of providers",
	"Config.Decide":      "the Go library's decision hook",
	"Egress.Decide":      "the gateway's decision hook",
	"LeaseTime":          "the time of a name's lease",
	"Options.HostKey":    "the host's key",
	"NoAudit":            "the Go library's option to keep no logs",
	"EvenIfMarked":       "the Go library's option to save memory that may hold a secret",
	"CgroupParent":       "the Go library's option for a parent cgroup",
	"WithoutJailer":      "the Go library's option to run without the jailer",
	"CompileInProcess":   "the Go library's option to compile in the same process",
}

// quotedText matches a text in double quotes. Such a text is the user's or the guest's, and is never rewritten.
const quotedText = `"(?:[^"\\\n]|\\.)*"`

var (
	// fieldMention matches a capitalized word that may be a field, such as Config.MemoryDir. Its groups are
	// what comes before the word, and the word with any path that follows.
	fieldMention = regexp.MustCompile(quotedText + `|(,? or (?:set )?|^|[\s(])((?:[a-z]+\.)?[A-Z]\w*(?:[./]\w+)*)`)
	// packagePrefixes matches the prefixes of sentinel errors. Its groups are the end of the clause before, and
	// the prefixes.
	packagePrefixes = regexp.MustCompile(
		quotedText + `|(?m)(^ *|[:;,] |\()((?:(?:sandbox|egress|snapshot|audit|workspace|interpreter): )+)`)
)

// withSubject rewords the sentinels whose only subject is their prefix.
var withSubject = strings.NewReplacer(
	": sandbox: died", ": the sandbox died",
	": sandbox: closed", ": the sandbox is closed",
)

// forUser rewrites a message of the library, so that it names flags and variables in place of Go fields, and
// reads well after the command's own "sandbox: ".
func forUser(message string) string {
	return withoutPackagePrefixes(withoutGoFields(message))
}

// withoutGoFields replaces each field that a message names. It drops an alternative remedy, as in
// ", or set EvenIfMarked", that a user of the command cannot follow.
func withoutGoFields(message string) string {
	return replaceUnquoted(message, fieldMention, func(before, field string) string {
		if flag, ok := lookUpField(flagFor, field); ok {
			return before + flag
		}
		description, ok := lookUpField(descriptionOf, field)
		if !ok {
			return before + field
		}
		if strings.HasSuffix(before, " or set ") {
			return ""
		}
		return before + description
	})
}

// lookUpField finds a field in a table by its whole name, or else by that name without its first parts.
func lookUpField(table map[string]string, field string) (string, bool) {
	for field != "" {
		if words, ok := table[field]; ok {
			return words, true
		}
		_, field, _ = strings.Cut(field, ".")
	}
	return "", false
}

// withoutPackagePrefixes drops the packages' prefixes. "egress: " and "snapshot: " stay, once, in a message
// that has no other word for its subject, as in "snapshot: wrong key".
func withoutPackagePrefixes(message string) string {
	message = withSubject.Replace(message)
	said := replaceUnquoted(message, packagePrefixes, func(before, _ string) string { return before })
	return replaceUnquoted(message, packagePrefixes, func(before, prefixes string) string {
		for _, subject := range []string{"egress", "snapshot"} {
			if strings.Contains(prefixes, subject) && !strings.Contains(said, subject) {
				said += subject
				return before + subject + ": "
			}
		}
		return before
	})
}

// replaceUnquoted replaces each match of pattern with what replace makes of its two groups. The pattern's first
// alternative must be quotedText, whose matches stay as they are.
func replaceUnquoted(text string, pattern *regexp.Regexp, replace func(before, found string) string) string {
	return pattern.ReplaceAllStringFunc(text, func(match string) string {
		if strings.HasPrefix(match, `"`) {
			return match
		}
		groups := pattern.FindStringSubmatch(match)
		return replace(groups[1], groups[2])
	})
}

// errorsForUser is a [slog.HandlerOptions.ReplaceAttr] that applies forUser to each error that is logged.
func errorsForUser(_ []string, attr slog.Attr) slog.Attr {
	if err, isError := attr.Value.Any().(error); isError {
		return slog.String(attr.Key, forUser(err.Error()))
	}
	return attr
}

// tell prints a message for the user.
func tell(format string, args ...any) {
	fmt.Fprintln(standardError, "sandbox:", printable.Lines(fmt.Sprintf(format, args...)))
}

// tellLosses says what a sandbox's name and volumes lack of what was last written to them.
func tellLosses(losses []string) {
	for _, loss := range losses {
		tell("%s", printable.Line(forUser(loss)))
	}
}

// tellFailure prints err, unless it is only a status, and returns the status that it stands for.
func tellFailure(err error) exitStatus {
	if err == nil {
		return 0
	}
	if status, isStatus := errors.AsType[exitStatus](err); isStatus {
		return status
	}
	tell("%s", forUser(err.Error()))
	switch {
	case errors.Is(err, sandbox.ErrCommandNotFound):
		return exitNotFound
	case errors.Is(err, sandbox.ErrNotExecutable):
		return exitNotExecutable
	}
	return exitFailed
}
