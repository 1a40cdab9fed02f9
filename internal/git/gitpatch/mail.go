package gitpatch

import (
	"bufio"
	"fmt"
	"io"
	"mime"
	"regexp"
	"strings"
	"time"
	"unicode"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
)

// significantLine matches the start of a line in a message that git am could take for the patch, for the next mail, for
// a header, or for the scissors that drop the lines above.
var significantLine = regexp.MustCompile(`(?m)^(diff -|Index: |---|>*From |(?i:from|subject|date):|\[PATCH\])`)

// scissors matches the mark that git am --scissors cuts at, however far it is indented.
var scissors = strings.NewReplacer(">8", "> 8", "8<", "8 <", ">%", "> %", "%<", "% <")

// WriteMail writes a commit and its changes in the form that git am takes. With hasCR it encodes the mail, since git am
// drops a plain carriage return. An error in writing may show only when w is flushed.
func WriteMail(w *bufio.Writer, commit gitrepo.Commit, changes []Change, hasCR bool) error {
	subject, body, _ := strings.Cut(strings.TrimSpace(printable(commit.Message)), "\n\n")
	encoding := "8bit"
	content := w
	if hasCR {
		encoding = "quoted-printable"
		content = bufio.NewWriter(quotingWriter{w})
	}
	fmt.Fprintf(w, "From %x Mon Sep 17 00:00:00 2001\n", commit.ID)
	fmt.Fprintf(w, "From: %s <%s>\n", displayName(commit.Author), strings.Join(strings.Fields(printable(commit.Email)), ""))
	fmt.Fprintf(w, "Date: %s\n", commit.Time.Format(time.RFC1123Z))
	fmt.Fprintf(w, "Subject: [PATCH] %s\n", mime.QEncoding.Encode("UTF-8", oneLine(subject)))
	fmt.Fprintf(w, "MIME-Version: 1.0\nContent-Type: text/plain; charset=UTF-8\nContent-Transfer-Encoding: %s\n\n", encoding)
	for line := range strings.Lines(body + "\n") {
		if strings.Contains(line, "--") {
			line = scissors.Replace(line)
		}
		content.WriteString(significantLine.ReplaceAllString(line, " $1"))
	}
	content.WriteString("---\n")
	for _, c := range changes {
		if err := Write(content, c); err != nil {
			return err
		}
	}
	content.WriteString("\n")
	return content.Flush()
}

// printable makes text valid UTF-8, with no control character but tabs and line feeds.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, strings.ReplaceAll(text, "\r\n", "\n"))
}

// oneLine also breaks up what git would decode as a header's encoded word, which could hold a line break.
func oneLine(text string) string {
	return strings.ReplaceAll(strings.Join(strings.Fields(text), " "), "=?", "= ?")
}

// displayName quotes an author's name for the header From.
func displayName(name string) string {
	quoted := `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(oneLine(printable(name))) + `"`
	return mime.BEncoding.Encode("UTF-8", quoted) // git decodes the header first, and then unquotes it
}

// A quotingWriter writes quoted-printable with the fewest escapes that git needs, so that a person can still read it.
type quotingWriter struct{ to io.Writer }

var quoting = strings.NewReplacer("=", "=3D", "\r", "=0D")

func (w quotingWriter) Write(p []byte) (int, error) {
	_, err := quoting.WriteString(w.to, string(p))
	return len(p), err
}
