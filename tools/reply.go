package tools

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	maxNote   = 2 << 10
	maxImages = 8
	// maxImage stays under 5 MB in base64, which is what model APIs commonly take.
	maxImage = 3 << 20
	// maxImageBytes keeps a reply within the line that a client will read.
	maxImageBytes = 6 << 20
)

var imageTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}

// A reply is what the model reads: sections of the guest's text, then the tool's notes, then images.
type reply struct {
	// room is the number of bytes that the sections share.
	room     int
	sections []section
	notes    []string
	images   []Image
	// imageBytes is the size of the images that are shown, and imagesLeftOut counts the other images.
	imageBytes, imagesLeftOut int
	failed                    bool
}

// A section is a piece of the guest's text, under an optional title.
type section struct {
	title, text string
	// dropped counts the bytes that are missing from the middle already.
	dropped int64
}

// add appends a section, unless text is empty.
func (r *reply) add(title, text string, dropped int64) {
	if text != "" {
		r.sections = append(r.sections, section{title, text, dropped})
	}
}

// note appends a sentence of the tool's own.
func (r *reply) note(format string, args ...any) {
	r.notes = append(r.notes, fmt.Sprintf(format, args...))
}

// fail appends a note, and marks the call as failed.
func (r *reply) fail(format string, args ...any) {
	r.failed = true
	r.note(format, args...)
}

// addImage appends an image if there is room. It takes the type from the bytes, since a client may refuse
// a whole reply for one image that is not what it claims to be.
func (r *reply) addImage(data []byte) {
	kind := http.DetectContentType(data)
	fits := len(data) <= maxImage && len(r.images) < maxImages && r.imageBytes+len(data) <= maxImageBytes
	if !fits || !slices.Contains(imageTypes, kind) {
		r.imagesLeftOut++
		return
	}
	r.images = append(r.images, Image{kind, data})
	r.imageBytes += len(data)
}

// result returns the reply in its public form, with the sections cut to fit the room.
func (r *reply) result() Reply {
	var text strings.Builder
	sectionLimit := r.sectionLimit()
	wasCut := false
	for _, s := range r.sections {
		if s.title != "" {
			fmt.Fprintf(&text, "[%s]\n", s.title)
		}
		text.WriteString(shorten(s.text, s.dropped, sectionLimit))
		if !strings.HasSuffix(s.text, "\n") && len(r.sections)+len(r.notes) > 1 {
			text.WriteString("\n")
		}
		wasCut = wasCut || s.dropped > 0 || len(s.text) > sectionLimit
	}
	if wasCut {
		r.note("The output was too long. To see the rest, print less, or write it to a file and read that in parts.")
	}
	if r.imagesLeftOut > 0 {
		r.note("Images left out: %d. A reply takes %d valid ones, of %d MiB each and %d MiB in all; "+
			"make them fewer or smaller.",
			r.imagesLeftOut, maxImages, maxImage>>20, maxImageBytes>>20)
	}
	text.WriteString(strings.Join(r.notes, "\n"))
	return Reply{Text: strings.ToValidUTF8(text.String(), "\uFFFD"), Images: r.images, IsError: r.failed}
}

// sectionLimit returns the most bytes that a section may have, if the short sections are to stay whole.
func (r *reply) sectionLimit() int {
	sizes := make([]int, len(r.sections))
	for i, s := range r.sections {
		sizes[i] = len(s.text)
	}
	slices.Sort(sizes)
	room := r.room
	for i, size := range sizes {
		if even := room / (len(sizes) - i); size > even {
			return even
		}
		room -= size
	}
	return r.room
}

// shorten cuts the middle out of a text that is longer than size, and says there how much is missing.
// dropped counts the bytes that were missing from the middle before.
func shorten(text string, dropped int64, size int) string {
	if len(text) <= size && dropped == 0 {
		return text
	}
	size = min(size, len(text))
	head := text[:runeStart(text, size/2)]
	tail := text[runeStart(text, len(text)-size/2):]
	dropped += int64(len(text) - len(head) - len(tail))
	return fmt.Sprintf("%s\n[... %d bytes left out ...]\n%s", head, dropped, tail)
}

// runeStart steps back to the start of the character at an offset.
func runeStart(text string, at int) int {
	for back := 0; back < utf8.UTFMax && back <= at && at < len(text); back++ {
		if utf8.RuneStart(text[at-back]) {
			return at - back
		}
	}
	return at
}
