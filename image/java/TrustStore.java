package quickmatch;

import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;

/** Converts certificates to the form that Java reads. Usage: TrustStore PEM OUTPUT */
public final class TrustStore {
    public static void main(String[] paths) throws Exception {
        KeyStore store = KeyStore.getInstance("JKS");
        store.load(null, null);
        try (var pem = new FileInputStream(paths[0]); var output = new FileOutputStream(paths[1])) {
            for (var authority : CertificateFactory.getInstance("X.509").generateCertificates(pem)) {
                store.setCertificateEntry(Integer.toString(store.size()), authority);
            }
            // The password of every JDK's store. It hides nothing.
            store.store(output, "changeit".toCharArray());
        }
    }
}
