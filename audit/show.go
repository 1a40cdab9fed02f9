package audit

import (
	"bufio"
	"fmt"
	"html"
	"io"
	"strings"
)

const timeFormat = "2006-01-02 15:04:05.000Z"

// A layout says how to write a timeline: what comes first, each record, and what comes last.
type layout struct {
	begin func(io.Writer, Report)
	row   func(io.Writer, Record)
	end   string
}

// show writes bundle as a timeline. It verifies the whole bundle before writing anything, and verifies it again while
// writing, in case the bundle has changed.
func show(w io.Writer, bundle io.ReadSeeker, trust Trust, as layout) error {
	start, err := bundle.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	report, err := Verify(bundle, trust)
	if err != nil {
		return err
	}
	if _, err := bundle.Seek(start, io.SeekStart); err != nil {
		return err
	}
	out := bufio.NewWriter(w) // Flush returns the first error of any write
	as.begin(out, report)
	trust.Head = report.Head
	_, err = Read(bundle, trust, func(r Record) error {
		as.row(out, r)
		return nil
	})
	if err != nil {
		return err
	}
	fmt.Fprint(out, as.end)
	return out.Flush()
}

// WriteText verifies a bundle and writes it as a timeline, with control characters escaped.
func WriteText(w io.Writer, bundle io.ReadSeeker, trust Trust) error {
	return show(w, bundle, trust, layout{begin: writeTextReport, row: writeTextRow})
}

func writeTextReport(w io.Writer, report Report) { fmt.Fprintln(w, report) }

func writeTextRow(w io.Writer, r Record) {
	fmt.Fprintf(w, "%5d  %s  %-7s %-10s %s\n",
		r.Seq, r.Time.UTC().Format(timeFormat), r.verdictWord(), word(string(r.Kind)), r.details())
}

// verdictWord returns the verdict of r as a timeline shows it.
func (r Record) verdictWord() string {
	switch r.Verdict {
	case "":
		return ""
	case Denied:
		return "DENIED"
	}
	return word(string(r.Verdict))
}

// pageStart is the format of a page up to its first row, given the log's id and the report. Its security policy lets
// the page run nothing and fetch nothing, even if some text were not escaped.
const pageStart = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; ` +
	`base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width">
<title>Sandbox record %[1]s</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { margin: 2rem auto; padding: 0 1rem; max-width: 90rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1rem; overflow-wrap: anywhere }
dt { font-weight: 600 } dd { margin: 0 }
table { border-collapse: collapse; width: 100%%; margin-top: 1rem }
th, td { padding: .2rem .6rem; text-align: left; vertical-align: top; white-space: nowrap; border-top: 1px solid #8883 }
td:last-child { font: 13px/1.65 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; width: 100%% }
.alarm { background: #e5484d30 } .process, .done { color: light-dark(#555, #aaa) }
body:has(#hide:checked) .process { display: none }
</style>
<h1>Sandbox record %[1]s</h1>
<dl>
%[2]s</dl>
<label><input type="checkbox" id="hide"> Hide processes</label>
<table>
<tr><th>#<th>Time<th>Verdict<th>Kind<th>Details
`

// WriteHTML is like [WriteText], but writes one web page, which needs no other file and has no script.
func WriteHTML(w io.Writer, bundle io.ReadSeeker, trust Trust) error {
	return show(w, bundle, trust, layout{begin: writeHTMLReport, row: writeHTMLRow, end: "</table>\n</html>\n"})
}

func writeHTMLReport(w io.Writer, report Report) {
	var facts strings.Builder
	for i, fact := range report.facts() {
		class := ""
		if i == 0 && !report.Trusted {
			class = "alarm"
		}
		fmt.Fprintf(&facts, "<dt class=%[1]q>%s<dd class=%[1]q>%[3]s\n", class, fact[0], html.EscapeString(fact[1]))
	}
	fmt.Fprintf(w, pageStart, html.EscapeString(report.Head.Log), facts.String())
}

func writeHTMLRow(w io.Writer, r Record) {
	fmt.Fprintf(w, "<tr class=%q><td>%d<td>%s<td>%s<td>%s<td>%s\n", r.class(), r.Seq, r.Time.UTC().Format(timeFormat),
		html.EscapeString(r.verdictWord()), html.EscapeString(word(string(r.Kind))), html.EscapeString(r.details()))
}

// class returns the CSS class of the row for r.
func (r Record) class() string {
	switch {
	case r.Verdict == Denied, r.Kind == Repeat, r.Kind == Gap:
		return "alarm"
	case r.Kind == Process, r.Kind == Attempt:
		return "process"
	case r.Kind == Done:
		return "done"
	}
	return ""
}
