package audit

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

var plainWord = regexp.MustCompile(`^[\w@%+=:,./*-]+$`)

// word returns text as it is if it is a plain word. Any other text is quoted, since it could pass for several words,
// or hold characters that a terminal would act on.
func word(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}

// words joins the result of word for each of texts.
func words(texts []string, between string) string {
	quoted := make([]string, len(texts))
	for i, text := range texts {
		quoted[i] = word(text)
	}
	return strings.Join(quoted, between)
}

// A phrase collects the parts of a description. Its methods skip a part that has no value.
type phrase []string

// text adds label and value, unless value is empty.
func (p *phrase) text(label, value string) {
	if value != "" {
		*p = append(*p, label+word(value))
	}
}

// list adds label and values, unless there are no values.
func (p *phrase) list(label string, values []string) {
	if len(values) > 0 {
		*p = append(*p, label+words(values, ", "))
	}
}

// when adds the formatted text if isSet is true. The caller must quote any text that a guest chose.
func (p *phrase) when(isSet bool, format string, args ...any) {
	if isSet {
		*p = append(*p, fmt.Sprintf(format, args...))
	}
}

func (p phrase) String() string { return strings.Join(p, " ") }

// String describes the action in one line that is safe to show.
func (a Action) String() string { return strings.TrimSpace(word(string(a.Kind)) + " " + a.details()) }

// details describes everything in a except its kind.
func (a Action) details() string {
	var p phrase
	p.text("", a.Op)
	p.text("", a.Change)
	if a.Host != "" {
		p.text("", fmt.Sprintf("%s:%d%s", a.Host, a.Port, a.Path))
	} else {
		p.when(a.Port != 0, "%d", a.Port)
		p.text("", a.Path)
	}
	p.when(len(a.Args) > 0, "[%s]", words(a.Args, " "))
	p.when(a.Process != 0, "command %d", a.Process)
	p.text("from ", a.Source)
	p.text("to ", a.Target)
	p.text("model ", a.Model)
	p.text("snapshot ", a.Snapshot)
	p.text("volume ", a.Volume)
	p.text("mode ", a.Mode)
	p.text("in ", a.Dir)
	p.text("as ", a.User)
	p.list("setting ", a.Env)
	p.list("with ", a.Secrets)
	p.text("sha256 ", a.SHA256)
	return p.String()
}

// details describes everything in r except its number, time, kind and verdict.
func (r Record) details() string {
	var p phrase
	p.when(r.Of != 0 && r.Kind != Gap, "#%d", r.Of)
	p.when(r.PID != 0, "pid %d", r.PID)
	p.when(r.ParentPID != 0, "of %d", r.ParentPID)
	p.when(r.Action.details() != "", "%s", r.Action.details())
	p.when(r.Of != 0 && r.Kind == Gap, "after #%d", r.Of)
	p.when(r.Kind == Process && r.Path == "" && len(r.Args) == 0, "(gone before it could be read)")
	p.when(r.Count != 0 && r.Kind == Process, "after %d unconfirmed attempts", r.Count)
	p.when(r.Count != 0 && r.Kind != Process, "%d times", r.Count)
	r.Outcome.describe(&p)
	r.Run.describe(&p)
	p.when(r.Rules.AllowAll, "allow every public host")
	p.when(r.Kind == Policy && !r.Rules.AllowAll && len(r.Rules.Allow) == 0, "allow nothing")
	p.list("allow ", r.Rules.Allow)
	p.list("deny ", r.Rules.Deny)
	p.list("routes ", r.Rules.Routes)
	p.list("secrets ", r.Rules.Secrets)
	p.list("options ", r.Rules.Options)
	p.text("because ", r.Reason)
	p.when(r.Clipped != 0, "(%d bytes clipped)", r.Clipped)
	return p.String()
}

func (o Outcome) describe(p *phrase) {
	p.when(o.Process != 0, "command %d", o.Process)
	if o.ExitCode != nil {
		p.when(true, "exit %d", *o.ExitCode)
	}
	p.text("killed by ", o.Killed)
	p.when(o.Status != 0, "status %d", o.Status)
	p.when(o.Sent != 0, "%d bytes out", o.Sent)
	p.when(o.Received != 0, "%d bytes in", o.Received)
	p.text("model ", o.Model)
	p.when(o.Tokens != Tokens{}, "tokens %s", o.Tokens.describe())
	p.text("snapshot ", o.Snapshot)
	p.text("error ", o.Error)
}

func (t Tokens) describe() string {
	p := phrase{fmt.Sprintf("%d in", t.Input)}
	p.when(t.Cached != 0, "(%d cached)", t.Cached)
	p.when(true, "and %d out", t.Output)
	p.when(t.Estimated, "(estimated)")
	return p.String()
}

func (r Run) describe(p *phrase) {
	p.text("sandbox ", r.Sandbox)
	p.text("name ", r.Name)
	p.text("namespace ", r.Namespace)
	p.text("on ", r.Provider)
	p.text("isolation ", r.Isolation)
	p.text("image ", r.Image)
	p.text("image id ", r.ImageID)
	p.list("labels ", r.Labels)
	p.list("limits ", r.Limits)
	p.when(r.Parent != Head{}, "copy of %s at #%d", word(r.Parent.Log), r.Parent.Records)
	p.when(r.Tracing != Tracing{}, "tracing %s", r.Tracing.describe())
}

func (t Tracing) describe() string {
	return fmt.Sprintf("%s, observed by %s", word(t.Coverage), word(t.Observer))
}

// facts returns the lines of the report, each as a label and a text.
func (r Report) facts() (facts [][2]string) {
	add := func(isSet bool, label, format string, args ...any) {
		if isSet {
			facts = append(facts, [2]string{label, fmt.Sprintf(format, args...)})
		}
	}
	add(r.Trusted, "verified", "intact, and signed by a trusted key")
	add(!r.Trusted, "UNTRUSTED", "intact, but no trusted key was given, so anyone could have made it")
	add(true, "key", "%s", strings.Join(r.Keys, ", "))
	add(true, "log", "%s, %d records, from %s to %s",
		word(r.Head.Log), r.Head.Records, r.From.UTC().Format(timeFormat), r.To.UTC().Format(timeFormat))
	add(r.Parent != Head{}, "parent", "%s at #%d", word(r.Parent.Log), r.Parent.Records)
	add(!r.Ended, "running", "the sandbox had not ended when this was exported")
	add(r.Crashes > 0, "crashes", "%d: the writer stopped without closing the log, and a later one said so", r.Crashes)
	add(r.Gaps > r.Crashes, "gaps", "%d: the timeline says what is missing", r.Gaps-r.Crashes)
	add(true, "denials", "%d", r.Denials)
	add(r.Tokens != Tokens{}, "tokens", "%s", r.Tokens.describe())
	add(true, "processes", "%d", r.Processes)
	add(r.Attempts > 0, "attempts", "%d more calls to start one, which failed or could not be reported", r.Attempts)
	for _, t := range r.Tracing {
		add(true, "tracing", "%s: %s", t.describe(), word(cmp.Or(t.Detail, "-")))
	}
	return facts
}

// String returns the report as lines that are safe to show.
func (r Report) String() string {
	var text strings.Builder
	for _, fact := range r.facts() {
		fmt.Fprintf(&text, "%-10s %s\n", fact[0], fact[1])
	}
	return text.String()
}
