package main

import (
	"encoding"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// labels is the value of a flag K=V that may be repeated.
type labels map[string]string

// UnmarshalText adds one label.
func (l labels) UnmarshalText(entry []byte) error {
	name, value, ok := strings.Cut(string(entry), "=")
	if !ok || name == "" {
		return errors.New("use K=V")
	}
	l[name] = value
	return nil
}

// list returns the labels as K=V, sorted.
func (l labels) list() (entries []string) {
	for _, name := range slices.Sorted(maps.Keys(l)) {
		entries = append(entries, name+"="+l[name])
	}
	return entries
}

// A textFlag makes a flag's value of anything that can parse itself.
type textFlag struct{ value encoding.TextUnmarshaler }

func (t textFlag) Set(s string) error { return t.value.UnmarshalText([]byte(s)) }

func (textFlag) String() string { return "" }

func (t textFlag) Type() string {
	return strings.ToLower(reflect.Indirect(reflect.ValueOf(t.value)).Type().Name())
}
