package interpreter

import "unicode/utf8"

// A transcript keeps the start and the end of a text, in whole characters.
type transcript struct {
	kept []byte
	// headSize is the length of the start that is kept. It is zero until the text has been too long.
	headSize int
	dropped  int64
}

func (t *transcript) add(text string) {
	t.kept = append(t.kept, text...)
	if len(t.kept) > 2*maxOutput { // twice the limit, so that not every call moves the tail
		t.shorten()
	}
}

// shorten drops the middle of the text, so that at most maxOutput bytes stay.
func (t *transcript) shorten() {
	if len(t.kept) <= maxOutput {
		return
	}
	if t.headSize == 0 {
		t.headSize = len(truncateUTF8(t.kept, maxOutput/2))
	}
	tail := len(t.kept) - maxOutput/2
	for !utf8.RuneStart(t.kept[tail]) {
		tail++
	}
	t.dropped += int64(tail - t.headSize)
	t.kept = append(t.kept[:t.headSize], t.kept[tail:]...)
}

func (t *transcript) finish() (text string, dropped int64) {
	t.shorten()
	return string(t.kept), t.dropped
}

// truncateUTF8 cuts text to at most size bytes, between two characters. The text must be longer than size.
func truncateUTF8[Text string | []byte](text Text, size int) Text {
	for !utf8.RuneStart(text[size]) {
		size--
	}
	return text[:size]
}
