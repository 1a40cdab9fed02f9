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

// significantLine matches the start of a line in a message that git am could take for the patch, for the next mail or
// for a header.
var significantLine = regexp.MustCompile(`(?m)^(diff -|Index: |---|>*From |(?i:from|subject|date):|\[PATCH\])`)

// scissors matches the mark that git am --scissors cuts at, however far it is indented.
var scissors = strings.NewReplacer(">8", "> 8", "8<", "8 <", ">%", "> %", "%<", "% <")

// AsMailed returns commit with the author and the message that [WriteMail] gives it. Git takes those for nothing but
// text. Since they can differ from the originals, a search for secrets has to cover them too.
func AsMailed(commit gitrepo.Commit) gitrepo.Commit {
	// Git takes the first word with an "@" for the address, even in a quoted name.
	commit.Author = orUnknown(oneLine(strings.ReplaceAll(printable(commit.Author), "@", " at ")))
	commit.Email = orUnknown(notInAddress.ReplaceAllString(printable(commit.Email), ""))
	subject, body, _ := strings.Cut(strings.TrimSpace(printable(commit.Message)), "\n\n")
	var message strings.Builder
	message.WriteString(oneLine(subject) + "\n\n")
	for line := range strings.Lines(body + "\n") {
		message.WriteString(significantLine.ReplaceAllString(withoutScissors(line), " $1"))
	}
	commit.Message = message.String()
	return commit
}

// notInAddress matches what git would take for the end of an address, a quote, a comment or an encoded word.
var notInAddress = regexp.MustCompile(`[\s<>"()\\?]`)

// orUnknown replaces a name or an address that has only punctuation, with which git makes no commit.
func orUnknown(text string) string {
	if strings.Trim(text, ` .,:;<>"\'`) == "" {
		return "unknown"
	}
	return text
}

// withoutScissors breaks up the marks in a line that git am --scissors could cut at. Git wants a third of the line to
// be marks, dashes and the spaces after those, and less than half of that to be spaces.
func withoutScissors(line string) string {
	broken := scissors.Replace(line)
	marks := len(broken) - len(line)
	if 6*(2*marks+strings.Count(line, "-")) < len(strings.TrimSpace(line)) {
		return line
	}
	return broken
}

// WriteMail writes a commit and its changes in the form that git am takes. With hasCR it encodes the mail, since git am
// drops a plain carriage return. An error in writing may show only when w is flushed.
func WriteMail(w *bufio.Writer, commit gitrepo.Commit, changes []Change, hasCR bool) error {
	commit = AsMailed(commit)
	subject, body, _ := strings.Cut(commit.Message, "\n\n")
	encoding := "8bit"
	content := w
	if hasCR {
		encoding = "quoted-printable"
		content = bufio.NewWriter(quotingWriter{w})
	}
	fmt.Fprintf(w, "From %x Mon Sep 17 00:00:00 2001\n", commit.ID)
	fmt.Fprintf(w, "From: %s <%s>\n", displayName(commit.Author), commit.Email)
	fmt.Fprintf(w, "Date: %s\n", commit.Time.Format(time.RFC1123Z))
	fmt.Fprintf(w, "Subject: [PATCH] %s\n", mime.QEncoding.Encode("UTF-8", subject))
	fmt.Fprint(w, "MIME-Version: 1.0\nContent-Type: text/plain; charset=UTF-8\n")
	fmt.Fprintf(w, "Content-Transfer-Encoding: %s\n\n", encoding)
	fmt.Fprint(content, body, "---\n")
	for _, c := range changes {
		if err := Write(content, c); err != nil {
			return err
		}
	}
	fmt.Fprintln(content)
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
	quoted := `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(name) + `"`
	return mime.BEncoding.Encode("UTF-8", quoted) // git decodes the header first, and then unquotes it
}

// A quotingWriter writes quoted-printable with the fewest escapes that git needs, so that a person can still read it.
type quotingWriter struct{ to io.Writer }

var quoting = strings.NewReplacer("=", "=3D", "\r", "=0D")

func (w quotingWriter) Write(p []byte) (int, error) {
	_, err := quoting.WriteString(w.to, string(p))
	return len(p), err
}
