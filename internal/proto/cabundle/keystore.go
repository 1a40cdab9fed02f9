package cabundle

import (
	"bytes"
	"crypto/sha1"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"unicode/utf16"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"
)

// These are fixed by the JKS format.
const (
	jksMagic              = 0xfeedfeed
	jksVersion            = 2
	jksTrustedCertificate = 2
	jksSalt               = "Mighty Aphrodite"
	// jksPassword is Java's default. A store of certificates holds nothing private.
	jksPassword = "changeit"
)

// These are encoded object identifiers of PKCS #12.
const (
	oidData         = "\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01"
	oidCertBag      = "\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03"
	oidFriendlyName = "\x2a\x86\x48\x86\xf7\x0d\x01\x09\x14"
)

var errKeyStore = errors.New("the key store is damaged, or has a key or a password of its own")

// A keyStore is a Java trust store.
type keyStore []keyStoreEntry

type keyStoreEntry struct {
	alias       string
	created     uint64 // in milliseconds
	certificate []byte // in DER
}

// KeyStore returns a Java trust store that has the certificates of a bundle.
func KeyStore(bundle []byte) []byte {
	var store keyStore
	for i, der := range Certificates(bundle) {
		store = append(store, keyStoreEntry{alias: strconv.Itoa(i), certificate: der})
	}
	return store.encode()
}

// encode returns the store in the JKS format, which every version of Java reads.
func (store keyStore) encode() []byte {
	order := binary.BigEndian
	appendText := func(out []byte, s string) []byte { return append(order.AppendUint16(out, uint16(len(s))), s...) }

	data := order.AppendUint32(nil, jksMagic)
	data = order.AppendUint32(data, jksVersion)
	data = order.AppendUint32(data, uint32(len(store)))
	for _, entry := range store {
		data = order.AppendUint32(data, jksTrustedCertificate)
		data = appendText(data, entry.alias)
		data = order.AppendUint64(data, entry.created)
		data = appendText(data, "X.509")
		data = order.AppendUint32(data, uint32(len(entry.certificate)))
		data = append(data, entry.certificate...)
	}
	return append(data, jksChecksum(data)...)
}

func jksChecksum(data []byte) []byte {
	var password []byte // in UTF-16
	for _, letter := range jksPassword {
		password = binary.BigEndian.AppendUint16(password, uint16(letter))
	}
	sum := sha1.Sum(slices.Concat(password, []byte(jksSalt), data))
	return sum[:]
}

// parseKeyStore reads the two forms in which Java comes with its roots: JKS and, from version 18, PKCS #12 with no
// password.
func parseKeyStore(data []byte) (keyStore, error) {
	if len(data) > sha1.Size && binary.BigEndian.Uint32(data) == jksMagic {
		return parseJKS(data)
	}
	return parsePKCS12(data)
}

func parseJKS(data []byte) (store keyStore, _ error) {
	end := len(data) - sha1.Size
	in := cryptobyte.String(data[:end])
	var version, count uint32
	hasHeader := in.Skip(4) && in.ReadUint32(&version) && in.ReadUint32(&count)
	if !hasHeader || version != jksVersion || !bytes.Equal(data[end:], jksChecksum(data[:end])) {
		return nil, errKeyStore
	}
	for range count {
		var entry keyStoreEntry
		var kind, size uint32
		var alias, format cryptobyte.String
		isWhole := in.ReadUint32(&kind) && in.ReadUint16LengthPrefixed(&alias) && in.ReadUint64(&entry.created) &&
			in.ReadUint16LengthPrefixed(&format) && in.ReadUint32(&size) && in.ReadBytes(&entry.certificate, int(size))
		if !isWhole || kind != jksTrustedCertificate || string(format) != "X.509" {
			return nil, errKeyStore
		}
		entry.alias = string(alias)
		store = append(store, entry)
	}
	return store, nil
}

// parsePKCS12 reads a PFX of RFC 7292 that has no MAC, no encryption, and only certificates.
func parsePKCS12(data []byte) (store keyStore, _ error) {
	in := cryptobyte.String(data)
	var pfx, safes cryptobyte.String
	if !in.ReadASN1(&pfx, asn1.SEQUENCE) || !pfx.SkipASN1(asn1.INTEGER) || !readData(&pfx, &safes) || !pfx.Empty() {
		return nil, errKeyStore
	}
	for !safes.Empty() {
		var bags cryptobyte.String
		if !readData(&safes, &bags) {
			return nil, errKeyStore
		}
		for !bags.Empty() {
			entry := keyStoreEntry{alias: strconv.Itoa(len(store))}
			if !readCertBag(&bags, &entry) {
				return nil, errKeyStore
			}
			store = append(store, entry)
		}
	}
	return store, nil
}

// readTyped reads the SEQUENCE of an object identifier, an explicitly tagged value and whatever follows, which is the
// shape of a ContentInfo, a SafeBag and a CertBag.
func readTyped(in, kind, value, rest *cryptobyte.String) bool {
	return in.ReadASN1(rest, asn1.SEQUENCE) && rest.ReadASN1(kind, asn1.OBJECT_IDENTIFIER) &&
		rest.ReadASN1(value, asn1.Tag(0).ContextSpecific().Constructed())
}

// readData reads a ContentInfo of plain data, and gives the items of the SEQUENCE that it holds.
func readData(in, items *cryptobyte.String) bool {
	var kind, value, rest, octets cryptobyte.String
	return readTyped(in, &kind, &value, &rest) && string(kind) == oidData &&
		value.ReadASN1(&octets, asn1.OCTET_STRING) && octets.ReadASN1(items, asn1.SEQUENCE)
}

// readCertBag reads a SafeBag that holds a certificate.
func readCertBag(in *cryptobyte.String, entry *keyStoreEntry) bool {
	var kind, bag, value, rest, attributes cryptobyte.String
	isCertBag := readTyped(in, &kind, &bag, &rest) && string(kind) == oidCertBag && rest.ReadASN1(&attributes, asn1.SET)
	if !isCertBag || !readTyped(&bag, &kind, &value, &rest) {
		return false
	}
	for !attributes.Empty() {
		var attribute, values, name cryptobyte.String
		if !attributes.ReadASN1(&attribute, asn1.SEQUENCE) || !attribute.ReadASN1(&kind, asn1.OBJECT_IDENTIFIER) {
			return false
		}
		const bmpString = asn1.Tag(30)
		if string(kind) == oidFriendlyName && attribute.ReadASN1(&values, asn1.SET) && values.ReadASN1(&name, bmpString) {
			entry.alias = decodeBMP(name)
		}
	}
	const longestAlias = 1<<16 - 1
	return len(entry.alias) <= longestAlias && value.ReadASN1Bytes(&entry.certificate, asn1.OCTET_STRING)
}

func decodeBMP(text cryptobyte.String) string {
	var units []uint16
	for unit := uint16(0); text.ReadUint16(&unit); {
		units = append(units, unit)
	}
	return string(utf16.Decode(units))
}
